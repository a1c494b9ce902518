//! Sorting through one instantiation of std's algorithm, each of which takes about 3 KB of code.

use std::cmp::Ordering;

/// Sorts `items` stably.
pub fn sort_items<T: Ord>(items: &mut [T]) {
    sort_items_by(items, T::cmp);
}

/// Sorts `items` stably by `compare`.
pub fn sort_items_by<T>(items: &mut [T], compare: impl Fn(&T, &T) -> Ordering) {
    let mut order = sort_indexes(items.len(), &|left, right| compare(&items[left], &items[right]));
    // Applies the permutation cycle by cycle, and marks each final position with its own index.
    for start in 0..order.len() {
        let mut index = start;
        loop {
            let source = std::mem::replace(&mut order[index], index);
            if source == start || source == index {
                break;
            }
            items.swap(index, source);
            index = source;
        }
    }
}

#[inline(never)]
fn sort_indexes(count: usize, compare: &dyn Fn(usize, usize) -> Ordering) -> Vec<usize> {
    let mut indexes: Vec<_> = (0..count).collect();
    indexes.sort_by(|left, right| compare(*left, *right));
    indexes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_order_equals_that_of_a_stable_sort() {
        for count in 0..200_usize {
            let mut actual: Vec<_> =
                (0..count).map(|index| (index * count * 7919 % 31, index)).collect();
            let mut expected = actual.clone();
            expected.sort_by_key(|(key, _)| *key);
            sort_items_by(&mut actual, |left, right| left.0.cmp(&right.0));
            assert_eq!(actual, expected);
        }
    }
}
