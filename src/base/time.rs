//! Timestamps and unique identifiers, in the formats of events and sessions.

use std::time::{SystemTime, UNIX_EPOCH};

use crate::sys::random;

/// Returns a random version 4 UUID in lower case.
pub fn generate_uuid() -> String {
    let bits = random::generate_u128() & !(0xf << 76 | 0x3 << 62) | 0x4 << 76 | 0x2 << 62;
    let hex = format!("{bits:032x}");
    [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-")
}

/// Returns the milliseconds since the Unix epoch, or 0 for an earlier `time`.
pub fn to_unix_ms(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as u64)
}

/// Formats `time` in UTC with milliseconds: `2026-03-01T09:00:00.120Z`.
pub fn format_iso8601(time: SystemTime) -> String {
    let ms = to_unix_ms(time);
    // Years are counted from 1 March 0000, so that a leap day is the last of its year.
    let days = ms / 86_400_000 + 719_468;
    let (era, day_of_era) = (days / 146_097, days % 146_097);
    let year = (day_of_era - day_of_era / 1460 + day_of_era / 36_524 - day_of_era / 146_096) / 365;
    let day_of_year = day_of_era - (365 * year + year / 4 - year / 100);
    let from_march = (5 * day_of_year + 2) / 153;
    let day = day_of_year - (153 * from_march + 2) / 5 + 1;
    let (year, month) = (era * 400 + year + from_march / 10, (from_march + 2) % 12 + 1);
    let (hour, minute, second) = (ms / 3_600_000 % 24, ms / 60_000 % 60, ms / 1000 % 60);
    format!("{year:04}-{month:02}-{day:02}T{hour:02}:{minute:02}:{second:02}.{:03}Z", ms % 1000)
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::time::Duration;

    #[test]
    fn times_are_utc_with_milliseconds() {
        let format_ms = |ms| format_iso8601(UNIX_EPOCH + Duration::from_millis(ms));
        assert_eq!(format_ms(0), "1970-01-01T00:00:00.000Z");
        assert_eq!(format_ms(1_709_251_199_999), "2024-02-29T23:59:59.999Z");
        assert_eq!(format_ms(1_772_355_600_120), "2026-03-01T09:00:00.120Z");
    }

    #[test]
    fn uuids_are_version_4() {
        let id = generate_uuid();
        assert!(id.len() == 36 && &id[14..15] == "4" && "89ab".contains(&id[19..20]), "{id}");
        assert_ne!(id, generate_uuid());
    }
}
