//! The backward pass of SwiGLU.

use half::bf16;
use ops::{Result, Routing, SwigluGradients};
use rayon::prelude::*;

use crate::device::Cpu;
use crate::math::{compute_sigmoid, convert_to_bf16, convert_to_f32, sum_pairs, vectorized};
use crate::tensor::{Tensor, allocate_zeros, get_row, par_rows_mut};

vectorized!(
    /// Fills `gate_up_gradient` and returns the gradient of `routing_weight`. `unweighted` is a scratch buffer.
    fn backpropagate_row(
        gate_up_gradient: &mut [bf16],
        activation_gradient: &[bf16],
        gate_up: &[bf16],
        routing_weight: f32,
        unweighted: &mut [f32],
    ) -> f32 {
        let width = activation_gradient.len();
        let (gates, ups) = gate_up.split_at(width);
        let (gate_gradient, up_gradient) = gate_up_gradient.split_at_mut(width);
        // Slices of a known length let the compiler remove the bounds checks.
        let ups = &ups[..width];
        let up_gradient = &mut up_gradient[..width];
        let unweighted = &mut unweighted[..width];
        for column in 0..width {
            let gate = convert_to_f32(gates[column]);
            let up = convert_to_f32(ups[column]);
            let gradient = convert_to_f32(activation_gradient[column]) * routing_weight;
            let sigmoid = compute_sigmoid(gate);
            gate_gradient[column] = convert_to_bf16(gradient * up * sigmoid * (1.0 + gate * (1.0 - sigmoid)));
            up_gradient[column] = convert_to_bf16(gradient * gate * sigmoid);
            unweighted[column] = gate * sigmoid * up;
        }
        sum_pairs(activation_gradient, unweighted, |gradient, value| convert_to_f32(gradient) * value)
    }
);

pub fn backpropagate_swiglu(
    activation_gradient: &Tensor<bf16>,
    gate_up: &Tensor<bf16>,
    routing: Option<&Routing<Cpu>>,
) -> Result<SwigluGradients<Cpu>> {
    let mut gradients = SwigluGradients {
        gate_up: allocate_zeros(gate_up.row_count(), gate_up.column_count())?,
        topk_weights: allocate_zeros(gate_up.row_count(), 1)?,
    };
    par_rows_mut(&mut gradients.gate_up).zip(&mut gradients.topk_weights.buffer).for_each_init(
        || vec![0.0; activation_gradient.column_count()],
        |scratch, ((row, gate_up_gradient), weight_gradient)| {
            let routing_weight = routing.map_or(1.0, |routing| routing.topk_weights.buffer[row]);
            let gradient = get_row(activation_gradient, row);
            *weight_gradient =
                backpropagate_row(gate_up_gradient, gradient, get_row(gate_up, row), routing_weight, scratch);
        },
    );
    Ok(gradients)
}
