//! A fingerprint of a model's weights that survives quantization, computed from sampled rows.

use std::collections::BTreeMap;

use common::ContentHasher;
use half::bf16;
use serde::{Deserialize, Serialize};

const SKETCH_BIT_COUNT: usize = u128::BITS as usize;
/// NVFP4 flips about 5 bits of a sketch, and unrelated weights differ in 64 with a standard deviation of 6.
const MAX_SKETCH_DISTANCE: u32 = 36;
const DIGEST_LENGTH: usize = 16;

/// The fingerprints of a model's weights, by names that do not depend on the layout of the checkpoint.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct WeightsFingerprint(BTreeMap<String, SampleFingerprint>);

/// The fingerprint of the values that were sampled from one weight. Adapters store it, so its definition is fixed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SampleFingerprint {
    /// The hash of the values in bf16, unless they are stored in a format that cannot represent every bf16 value.
    digest: Option<String>,
    /// A SimHash in hexadecimal: bit `i` is the sign of the sum of the values whose index is `i` modulo 128. A sample that
    /// is mostly zeros has none, because quantization flushes the rows of unused neurons to zero.
    sketch: Option<String>,
}

impl SampleFingerprint {
    /// Fingerprints `values`. `is_exact` is whether they are stored in bf16 or f32.
    pub fn from_values(values: &[f32], is_exact: bool) -> Self {
        let digest = is_exact.then(|| {
            let rounded = Vec::from_iter(values.iter().map(|&value| bf16::from_f32(value)));
            let mut hasher = ContentHasher::default();
            hasher.add_bytes(bytemuck::cast_slice(&rounded));
            hasher.finish_hex()[..DIGEST_LENGTH].to_owned()
        });
        let mut sums = [0.0; SKETCH_BIT_COUNT];
        for chunk in values.chunks(SKETCH_BIT_COUNT) {
            sums.iter_mut().zip(chunk).for_each(|(sum, value)| *sum += value);
        }
        let bits = sums.iter().fold(0u128, |bits, &sum| bits << 1 | u128::from(sum > 0.0));
        let zero_count = values.iter().filter(|&&value| value == 0.0).count();
        Self { digest, sketch: (2 * zero_count < values.len()).then(|| format!("{bits:032x}")) }
    }

    fn conflicts_with(&self, other: &Self) -> bool {
        if let (Some(digest), Some(other_digest)) = (&self.digest, &other.digest) {
            return digest != other_digest;
        }
        let parse_sketch = |sample: &Self| u128::from_str_radix(sample.sketch.as_ref()?, 16).ok();
        let sketches = parse_sketch(self).zip(parse_sketch(other));
        sketches.is_some_and(|(first, second)| (first ^ second).count_ones() > MAX_SKETCH_DISTANCE)
    }
}

impl WeightsFingerprint {
    /// Returns the name of a weight that both models have, and whose values differ by more than quantization explains.
    pub fn find_conflict(&self, other: &Self) -> Option<&str> {
        let is_conflict = |(name, sample): &(&String, &SampleFingerprint)| {
            other.0.get(*name).is_some_and(|other_sample| sample.conflicts_with(other_sample))
        };
        self.0.iter().find(is_conflict).map(|(name, _)| name.as_str())
    }
}

impl FromIterator<(String, SampleFingerprint)> for WeightsFingerprint {
    fn from_iter<I: IntoIterator<Item = (String, SampleFingerprint)>>(samples: I) -> Self {
        Self(samples.into_iter().collect())
    }
}

#[test]
fn stored_definition_is_unchanged() {
    let values = Vec::from_iter((0..300).map(|index| (index * index % 23 - 8) as f32));
    let actual = serde_json::to_string(&SampleFingerprint::from_values(&values, true)).unwrap();
    assert_eq!(actual, r#"{"digest":"5d8fbc3e35ddc952","sketch":"5a8ad0b515a0aa1ce15439c2a8738550"}"#);
}
