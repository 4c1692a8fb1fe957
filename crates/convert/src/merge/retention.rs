//! Measuring how much of an update remains after rounding.
//!
//! The change that a merge makes to the weights is decomposed into a multiple of the update and orthogonal noise.

use std::iter::Sum;

use checkpoint::peft::{LinearSpec, SublayerKind};
use multiversion::multiversion;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// Inner products of the base weights, the update and the change, which is the merged weight minus the base weight.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct UpdateRetention {
    squared_weights: f64,
    squared_update: f64,
    squared_change: f64,
    change_times_update: f64,
}

impl UpdateRetention {
    pub(super) fn from_values(base: &[f32], update: &[f32], merged: &[f32]) -> Self {
        compute_inner_products(base, update, merged)
    }

    pub(super) fn is_finite(&self) -> bool {
        self.squared_change.is_finite()
    }

    /// Returns the projection of the change onto the update: 1 if the update is fully retained, and 0 if it is erased.
    pub fn retained_fraction(self) -> f64 {
        self.change_times_update / self.squared_update
    }

    /// Returns the RMS of the update divided by the RMS of the base weights.
    pub fn relative_update(self) -> f64 {
        (self.squared_update / self.squared_weights).sqrt()
    }

    /// Returns the RMS of the orthogonal part of the change divided by the RMS of the base weights.
    pub fn relative_noise(self) -> f64 {
        let squared_noise = (self.squared_change - self.retained_fraction() * self.change_times_update).max(0.0);
        (squared_noise / self.squared_weights).sqrt()
    }

    /// Returns whether the retained fraction differs from 1 by more than 0.5. Rounding can also amplify the update:
    /// many NVFP4 values are midpoints between two bf16 values, where any update determines the rounding direction.
    fn is_lost(self) -> bool {
        (self.retained_fraction() - 1.0).abs() > 0.5
    }
}

impl Sum for UpdateRetention {
    fn sum<I: Iterator<Item = Self>>(terms: I) -> Self {
        terms.fold(Self::default(), |total, term| Self {
            squared_weights: total.squared_weights + term.squared_weights,
            squared_update: total.squared_update + term.squared_update,
            squared_change: total.squared_change + term.squared_change,
            change_times_update: total.change_times_update + term.change_times_update,
        })
    }
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512vl", "x86_64+avx2"))]
fn compute_inner_products(base: &[f32], update: &[f32], merged: &[f32]) -> UpdateRetention {
    // One accumulator per lane lets the loop vectorize. Rows are whole blocks, so their length is a multiple of this.
    const LANE_COUNT: usize = 8;
    let mut squared_weights = [0f64; LANE_COUNT];
    let mut squared_update = [0f64; LANE_COUNT];
    let mut squared_change = [0f64; LANE_COUNT];
    let mut change_times_update = [0f64; LANE_COUNT];
    let vectors = base.as_chunks::<LANE_COUNT>().0.iter().zip(update.as_chunks::<LANE_COUNT>().0);
    for ((base, update), merged) in vectors.zip(merged.as_chunks::<LANE_COUNT>().0) {
        for lane in 0..LANE_COUNT {
            let base_value = f64::from(base[lane]);
            let update_value = f64::from(update[lane]);
            let change = f64::from(merged[lane] - base[lane]);
            squared_weights[lane] += base_value * base_value;
            squared_update[lane] += update_value * update_value;
            squared_change[lane] += change * change;
            change_times_update[lane] += change * update_value;
        }
    }
    UpdateRetention {
        squared_weights: squared_weights.iter().sum(),
        squared_update: squared_update.iter().sum(),
        squared_change: squared_change.iter().sum(),
        change_times_update: change_times_update.iter().sum(),
    }
}

const ROUTED_EXPERTS: &str = "routed experts";
const DENSE_MLPS: &str = "dense MLPs";
const ATTENTION: &str = "attention";

/// The retention of the update in each component of the model.
///
/// Components are evaluated separately, because the experts have most of an adapter's parameters while attention may
/// account for most of its effect.
#[derive(Debug)]
pub struct MergeReport {
    /// The name and the retention of each component with a nonzero update.
    pub components: Vec<(&'static str, UpdateRetention)>,
}

impl MergeReport {
    pub(super) fn new<'a>(layers: impl Iterator<Item = (&'a LinearSpec, UpdateRetention)> + Clone) -> Self {
        let sum_component = |name: &'static str| {
            let component_layers = layers.clone().filter(|(spec, _)| get_component_name(spec) == name);
            (name, component_layers.map(|(_, retention)| retention).sum::<UpdateRetention>())
        };
        let components = [ROUTED_EXPERTS, DENSE_MLPS, ATTENTION].into_iter().map(sum_component);
        Self { components: components.filter(|(_, retention)| retention.squared_update > 0.0).collect() }
    }

    /// Returns the first component whose update is lost.
    pub fn find_lost_component(&self) -> Option<(&'static str, UpdateRetention)> {
        self.components.iter().copied().find(|(_, retention)| retention.is_lost())
    }

    /// Returns the `summary` of the manifest.
    pub(super) fn to_json(&self) -> Value {
        let serialize_component = |&(name, retention): &(&str, UpdateRetention)| {
            let values = json!({
                "kept": retention.retained_fraction(),
                "update": retention.relative_update(),
                "noise": retention.relative_noise(),
            });
            (name.to_owned(), values)
        };
        let components = Value::from_iter(self.components.iter().map(serialize_component));
        json!({"forced": self.find_lost_component().is_some(), "parts": components})
    }
}

fn get_component_name(spec: &LinearSpec) -> &'static str {
    match spec.sublayer {
        _ if spec.expert_count.is_some() => ROUTED_EXPERTS,
        SublayerKind::Mlp => DENSE_MLPS,
        SublayerKind::Attention => ATTENTION,
    }
}
