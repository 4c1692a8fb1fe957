//! Comparing the prefixes of sequences.

/// Returns the length of the longest common prefix of `first` and `second`.
pub fn common_prefix_length<T: PartialEq>(first: &[T], second: &[T]) -> usize {
    first.iter().zip(second).take_while(|(left, right)| left == right).count()
}
