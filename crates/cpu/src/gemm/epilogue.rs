//! Scaling, rounding and storing the accumulators of a GEMM tile.
#![allow(unsafe_code, reason = "tasks write disjoint regions of one output")]

use std::hint::black_box;

use half::bf16;
use ops::Routing;

use super::shared_rows::SharedRows;
use crate::device::Cpu;
use crate::kernel::{Accumulators, LANES};
use crate::math::{compute_sigmoid, convert_to_bf16, convert_to_f32, vectorized};

/// The conversion and the destination of the accumulators.
pub enum Epilogue<'a> {
    Bf16(SharedRows<'a, bf16>),
    F32(SharedRows<'a, f32>),
    /// A panel pair consists of 16 gate columns and the corresponding up columns.
    Swiglu {
        activation: SharedRows<'a, bf16>,
        gate_up: Option<SharedRows<'a, bf16>>,
    },
}

vectorized!(
    pub fn scale_columns(accumulators: &mut [Accumulators], scales: Accumulators) {
        for row in accumulators {
            // Without the barrier, the compiler vectorizes across rows, with gather instructions.
            for (accumulator, scale) in black_box(row).as_flattened_mut().iter_mut().zip(scales.as_flattened()) {
                *accumulator *= scale;
            }
        }
    }

    pub fn scale_rows(accumulators: &mut [Accumulators], scales: &[f32]) {
        for (row, scale) in accumulators.iter_mut().zip(scales) {
            black_box(row).as_flattened_mut().iter_mut().for_each(|accumulator| *accumulator *= scale);
        }
    }

    /// Writes `accumulators` to `output_rows`. `first_columns` holds the first output column of each panel.
    pub fn store_tile(
        epilogue: &Epilogue,
        accumulators: &[Accumulators],
        output_rows: &[usize],
        first_columns: [usize; 2],
        routing: Option<&Routing<Cpu>>,
    ) {
        let panel_count = if first_columns[0] == first_columns[1] { 1 } else { 2 };
        for (accumulators, &row) in accumulators.iter().zip(output_rows) {
            let mut rounded = [[bf16::ZERO; LANES]; 2];
            for (rounded, &accumulator) in rounded.as_flattened_mut().iter_mut().zip(accumulators.as_flattened()) {
                *rounded = convert_to_bf16(accumulator);
            }
            // SAFETY: an output row belongs to one group, and each panel pair of a row belongs to one task.
            unsafe {
                match epilogue {
                    Epilogue::Bf16(output) => (0..panel_count)
                        .for_each(|panel| output.write_values(row, first_columns[panel], &rounded[panel])),
                    Epilogue::F32(output) => (0..panel_count)
                        .for_each(|panel| output.write_values(row, first_columns[panel], &accumulators[panel])),
                    Epilogue::Swiglu { activation, gate_up } => {
                        let routing_weight = routing.map_or(1.0, |routing| routing.topk_weights.buffer[row]);
                        let mut values = [bf16::ZERO; LANES];
                        for (lane, value) in values.iter_mut().enumerate() {
                            let gate = convert_to_f32(rounded[0][lane]);
                            let up = convert_to_f32(rounded[1][lane]);
                            *value = convert_to_bf16(gate * compute_sigmoid(gate) * up * routing_weight);
                        }
                        activation.write_values(row, first_columns[0], &values);
                        if let Some(gate_up) = gate_up {
                            (0..2).for_each(|panel| gate_up.write_values(row, first_columns[panel], &rounded[panel]));
                        }
                    }
                }
            }
        }
    }
);
