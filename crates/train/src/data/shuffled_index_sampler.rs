//! The order in which training examples are sampled.

use common::RngKey;

/// Samples every example once per epoch, with a new permutation for each epoch. Its state is determined by the key and
/// [`Self::sampled_count`], so a run can resume at any point.
#[derive(Clone)]
pub struct ShuffledIndexSampler {
    rng_key: RngKey,
    sampled_count: usize,
    /// The permutation of `permutation_epoch`.
    permutation: Vec<usize>,
    permutation_epoch: Option<usize>,
}

impl ShuffledIndexSampler {
    /// Creates a sampler over `example_count` examples that has already returned `sampled_count` of them.
    pub fn new(rng_key: RngKey, example_count: usize, sampled_count: usize) -> Self {
        Self { rng_key, sampled_count, permutation: vec![0; example_count], permutation_epoch: None }
    }

    /// Returns the number of examples sampled since the start of the run.
    pub fn sampled_count(&self) -> usize {
        self.sampled_count
    }

    /// Returns the fractional number of epochs sampled since the start of the run.
    pub fn get_epoch(&self) -> f64 {
        self.sampled_count as f64 / self.permutation.len() as f64
    }

    /// Returns the next `count` entries of `examples`.
    pub fn sample_examples<'a, T>(&mut self, examples: &'a [T], count: usize) -> Vec<&'a T> {
        (0..count).map(|_| &examples[self.sample_index()]).collect()
    }

    fn sample_index(&mut self) -> usize {
        let example_count = self.permutation.len();
        let epoch = self.sampled_count / example_count;
        if self.permutation_epoch.replace(epoch) != Some(epoch) {
            // A Fisher-Yates shuffle.
            let epoch_key = self.rng_key.fold_in(epoch as u64);
            self.permutation = (0..example_count).collect();
            for index in 1..example_count {
                let other_index = epoch_key.fold_in(index as u64).sample_below(index as u64 + 1);
                self.permutation.swap(index, other_index as usize);
            }
        }
        let index = self.permutation[self.sampled_count % example_count];
        self.sampled_count += 1;
        index
    }
}

#[test]
fn each_epoch_is_a_new_permutation_and_sampling_resumes_at_any_offset() {
    let examples: Vec<usize> = (0..7).collect();
    let key = RngKey::new(3);
    let expected = ShuffledIndexSampler::new(key, 7, 0).sample_examples(&examples, 21);
    assert!(expected.chunks(7).all(|epoch| examples.iter().all(|example| epoch.contains(&example))));
    assert_ne!(expected[..7], expected[7..14]);
    for offset in 0..21 {
        assert_eq!(
            ShuffledIndexSampler::new(key, 7, offset).sample_examples(&examples, 21 - offset),
            expected[offset..]
        );
    }
}
