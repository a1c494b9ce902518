//! JSON numbers: integers of any length, and 64-bit floats.
//!
//! A [`Number`] stores its text. [`parse_number`] produces one canonical text for each value.

use std::cmp::Ordering;

use serde_json::Number;

/// Parses a JSON or YAML number. An integer keeps every digit. Returns `None` if `text` is not a
/// number, a float that overflows, or a hexadecimal or octal literal of more than 128 bits.
pub fn parse_number(text: &str) -> Option<Number> {
    if let Ok(integer) = text.parse::<i64>() {
        return Some(integer.into());
    }
    for (prefix, radix) in [("0x", 16), ("0o", 8)] {
        if let Some(digits) = text.strip_prefix(prefix) {
            return Number::from_u128(u128::from_str_radix(digits, radix).ok()?);
        }
    }
    let digits = text.trim_prefix(['-', '+']);
    if !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return build_integer(text.starts_with('-'), digits);
    }
    Number::from_f64(text.parse().ok()?)
}

fn build_integer(is_negative: bool, digits: &str) -> Option<Number> {
    match digits.trim_start_matches('0') {
        "" => Some(0.into()),
        digits => [if is_negative { "-" } else { "" }, digits].concat().parse().ok(),
    }
}

/// Returns whether `number` is written without a fraction or an exponent.
fn is_integer_literal(number: &Number) -> bool {
    !number.as_str().contains(['.', 'e', 'E'])
}

/// Returns whether `number` has no fractional part. `2.0` is an integer.
pub fn is_integer(number: &Number) -> bool {
    is_integer_literal(number) || to_f64(number).fract() == 0.0
}

/// Returns the nearest float, which is infinite for an integer of more than 308 digits.
pub fn to_f64(number: &Number) -> f64 {
    number.as_str().parse().unwrap_or_default()
}

/// Compares two numbers by value. The comparison of two integers is exact.
pub fn compare_numbers(left: &Number, right: &Number) -> Ordering {
    if !is_integer_literal(left) || !is_integer_literal(right) {
        return to_f64(left).partial_cmp(&to_f64(right)).unwrap_or(Ordering::Equal);
    }
    let (left, right) = (left.as_str(), right.as_str());
    let magnitude_order = left.len().cmp(&right.len()).then(left.cmp(right));
    match (left.starts_with('-'), right.starts_with('-')) {
        (false, false) => magnitude_order,
        (true, true) => magnitude_order.reverse(),
        (is_left_negative, is_right_negative) => is_right_negative.cmp(&is_left_negative),
    }
}

/// Returns the sum, which is exact if all `numbers` are integers. Returns `None` on float overflow.
pub fn sum_numbers(numbers: &[&Number]) -> Option<Number> {
    if !numbers.iter().all(|number| is_integer_literal(number)) {
        return Number::from_f64(numbers.iter().map(|number| to_f64(number)).sum());
    }
    // A negative sum leaves a borrow. It is then computed again with the opposite sign.
    for sign in [1, -1] {
        let mut columns = Vec::new();
        for number in numbers {
            match number.as_str().strip_prefix('-') {
                Some(digits) => add_digits(&mut columns, digits, -sign),
                None => add_digits(&mut columns, number.as_str(), sign),
            }
        }
        if propagate_carries(&mut columns) {
            return build_from_columns(sign < 0, &columns);
        }
    }
    None
}

/// Adds `sign` times each decimal digit to `columns`, which starts at the least significant digit.
fn add_digits(columns: &mut Vec<i64>, digits: &str, sign: i64) {
    columns.resize(columns.len().max(digits.len()), 0);
    for (column, digit) in columns.iter_mut().zip(digits.bytes().rev()) {
        *column += sign * i64::from(digit - b'0');
    }
}

/// Reduces each column to one decimal digit. Returns `false` if the total is negative.
fn propagate_carries(columns: &mut Vec<i64>) -> bool {
    let mut carry = 0;
    for column in columns.iter_mut() {
        (carry, *column) = ((*column + carry).div_euclid(10), (*column + carry).rem_euclid(10));
    }
    while carry > 0 {
        columns.push(carry % 10);
        carry /= 10;
    }
    carry == 0
}

fn build_from_columns(is_negative: bool, columns: &[i64]) -> Option<Number> {
    let digits: String =
        columns.iter().rev().map(|digit| char::from(b'0' + *digit as u8)).collect();
    build_integer(is_negative, &digits)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_value_has_one_canonical_text() {
        for (text, expected) in [
            ("+00089014103211118510720", "89014103211118510720"),
            ("-89014103211118510720", "-89014103211118510720"),
            ("0xffffffffffffffffff", "4722366482869645213695"),
            ("0o17", "15"),
            ("-0", "0"),
            ("1.50", "1.5"),
            ("1E3", "1000.0"),
        ] {
            assert_eq!(parse_number(text).unwrap().as_str(), expected);
        }
        assert_eq!(parse_number("1e999"), None);
        assert!(is_integer(&parse_number(&"9".repeat(400)).unwrap()));
    }

    #[test]
    fn sums_and_comparisons_match_128_bit_arithmetic() {
        let magnitudes = [0, 1, 9, 999, 1000, i128::from(u64::MAX), 10_i128.pow(30) - 1];
        let values: Vec<i128> = magnitudes.iter().flat_map(|value| [*value, -value]).collect();
        let to_number = |value: i128| parse_number(&value.to_string()).unwrap();
        for &left in &values {
            for &right in &values {
                let (first, second) = (to_number(left), to_number(right));
                assert_eq!(compare_numbers(&first, &second), left.cmp(&right));
                let sum = sum_numbers(&[&first, &second, &second]);
                assert_eq!(sum, Some(to_number(left + 2 * right)));
            }
        }
    }
}
