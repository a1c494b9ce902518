//! HTTP dates (RFC 9110, section 5.6.7).

const MONTHS: [&str; 12] =
    ["Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec"];

/// Returns the Unix time of a date in any of the three formats, or `None` if `text` is not one.
pub fn parse_http_date(text: &str) -> Option<u64> {
    let words = text.split([' ', ',', '-', ':']).filter(|word| !word.is_empty());
    let month = words.clone().find_map(|word| MONTHS.iter().position(|month| *month == word))?;
    let numbers: Vec<u64> =
        words.filter_map(|word| word.parse::<u16>().ok()).map(u64::from).collect();
    let (day, year, hour, minute, second) = match numbers[..] {
        // Only the asctime format lacks the comma, and it has the year last.
        [day, hour, minute, second, year] if !text.contains(',') => {
            (day, year, hour, minute, second)
        }
        [day, year, hour, minute, second, ..] => (day, year, hour, minute, second),
        _ => return None,
    };
    let year = year + [2000, 1900, 0][usize::from(year >= 70) + usize::from(year >= 100)];
    // Years are counted from March, so that a leap day is the last day of its year.
    let (year, month) = (year - u64::from(month < 2), (month as u64 + 10) % 12);
    let day_count = year * 365 + year / 4 - year / 100 + year / 400 + (153 * month + 2) / 5 + day;
    Some(((day_count.checked_sub(719_469)? * 24 + hour) * 60 + minute) * 60 + second)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_three_formats_agree() {
        for text in [
            "Sun, 06 Nov 1994 08:49:37 GMT",
            "Sunday, 06-Nov-94 08:49:37 GMT",
            "Sun Nov  6 08:49:37 1994",
        ] {
            assert_eq!(parse_http_date(text), Some(784_111_777), "{text}");
        }
        assert_eq!(parse_http_date("Thu, 29 Feb 2024 23:59:59 GMT"), Some(1_709_251_199));
        assert_eq!([parse_http_date("soon"), parse_http_date("Jan 1")], [None, None]);
    }
}
