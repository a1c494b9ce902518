//! The records of a pax extended header: `LENGTH KEY=VALUE`, each ending in a newline.

/// Returns one record. Its length field includes its own digits.
pub fn format_record(key: &str, value: &str) -> String {
    let rest = format!(" {key}={value}\n");
    let with_digits = |length: usize| rest.len() + length.to_string().len();
    format!("{}{rest}", with_digits(with_digits(rest.len())))
}

/// Removes the first record from `records` and returns its key and value, or `None` if malformed.
pub fn take_record<'a>(records: &mut &'a [u8]) -> Option<(&'a [u8], &'a [u8])> {
    let (digits, _) = split_at_first(records, b' ')?;
    let record = records.split_off(..usize::try_from(parse_decimal(digits)?).ok()?)?;
    split_at_first(record.get(digits.len() + 1..)?.strip_suffix(b"\n")?, b'=')
}

pub fn parse_decimal(digits: &[u8]) -> Option<u64> {
    str::from_utf8(digits).ok().filter(|digits| !digits.starts_with('+'))?.parse().ok()
}

fn split_at_first(bytes: &[u8], separator: u8) -> Option<(&[u8], &[u8])> {
    let index = bytes.iter().position(|byte| *byte == separator)?;
    Some((&bytes[..index], &bytes[index + 1..]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn records_round_trip_at_every_length() {
        for length in 0..1100 {
            let value = "=\n ".repeat(400)[..length].to_string();
            let record = format_record("path", &value);
            let mut rest = record.as_bytes();
            assert_eq!(take_record(&mut rest), Some((&b"path"[..], value.as_bytes())));
            assert!(rest.is_empty());
        }
    }

    #[test]
    fn incorrect_length_is_malformed() {
        for invalid_record in
            ["0 a=b\n", "2 a=b\n", "5 a=b\n", "7 a=b\n", "+7 a=b\n", "6 a-b\n", "a=b\n"]
        {
            assert_eq!(take_record(&mut invalid_record.as_bytes()), None, "{invalid_record:?}");
        }
    }
}
