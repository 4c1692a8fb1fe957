//! Microbenchmarks on the experts of one layer: the grouped NVFP4 GEMM without LoRA, and quantization.

use std::time::Instant;

use anyhow::{Context, Result};
use common::RngKey;
use model::ModelConfig;
use nvfp4::Recipe;
use ops::{Device, Gemm, MatrixShape, RouterConfig, WIDTH_ALIGNMENT, WeightFormat, bf16};

use super::table::TableRow;
use super::timing::measure_seconds_since;

const TOKEN_COUNTS: [usize; 4] = [16, 128, 512, 8192];
const ITERATIONS_PER_RUN: usize = 10;
/// The limit on the number of values that one call quantizes. It is far larger than any cache.
const MAX_QUANTIZED_VALUES: usize = 1 << 27;

/// The router and the weight shapes of the first MoE layer.
struct ExpertLayer {
    router: RouterConfig,
    projections: [ExpertProjection; 2],
}

struct ExpertProjection {
    name: &'static str,
    shape: MatrixShape,
}

impl ExpertLayer {
    fn from_model_config(config: &ModelConfig) -> Result<Self> {
        let moe_config = config.get_moe_configs().next().context("the model has no routed experts")?;
        let router = moe_config.router.routing;
        let intermediate_size = moe_config.experts.intermediate_size;
        let create_projection = |name, row_count, column_count| ExpertProjection {
            name,
            shape: MatrixShape { group_count: router.expert_count, row_count, column_count, part_count: 1 },
        };
        let gate_up = create_projection("gate+up", 2 * intermediate_size, config.hidden_size);
        let down = create_projection("down", config.hidden_size, intermediate_size);
        Ok(Self { router, projections: [gate_up, down] })
    }
}

/// Returns the median time of one call of `operation` over `run_count` runs, after one warm-up run.
fn measure_median_seconds(
    device: &impl Device,
    run_count: usize,
    mut operation: impl FnMut() -> ops::Result<()>,
) -> Result<f64> {
    let measure_run = |_| {
        let start = Instant::now();
        (0..ITERATIONS_PER_RUN).try_for_each(|_| operation())?;
        measure_seconds_since(device, start)
    };
    let mut seconds = (0..=run_count).map(measure_run).collect::<Result<Vec<_>>>()?.split_off(1);
    seconds.sort_by(f64::total_cmp);
    Ok(seconds[run_count / 2] / ITERATIONS_PER_RUN as f64)
}

/// Measures the throughput of quantizing the f32 master weights of each projection.
pub fn measure_quantization<D: Device>(device: &D, config: &ModelConfig, run_count: usize) -> Result<Vec<TableRow>> {
    let mut rows = Vec::new();
    for ExpertProjection { name, shape } in ExpertLayer::from_model_config(config)?.projections {
        let matrix_size = shape.row_count * shape.column_count;
        let group_count = shape.group_count.min(MAX_QUANTIZED_VALUES.div_ceil(matrix_size));
        let master_weights =
            device.upload(&RngKey::new(0).sample_uniform(group_count * matrix_size, 0.03), shape.column_count)?;
        let mut matrix = device.allocate_matrix(MatrixShape { group_count, ..shape }, WeightFormat::Nvfp4)?;
        for recipe in [Recipe::Plain, Recipe::default()] {
            let quantize_weights = || device.quantize_master_to_matrix(&mut matrix, &master_weights, recipe);
            let seconds = measure_median_seconds(device, run_count, quantize_weights)?;
            let throughput = (master_weights.element_count() * size_of::<f32>()) as f64 / seconds / 1e9;
            let label = format!("quantize {group_count} experts' {name}");
            rows.push(TableRow::new(label, format!("{throughput:.1} GB/s of f32, {recipe}")));
        }
    }
    Ok(rows)
}

/// Measures the forward and the backward grouped GEMM of each projection.
pub fn measure_grouped_gemms<D: Device>(device: &D, config: &ModelConfig, run_count: usize) -> Result<Vec<TableRow>> {
    let ExpertLayer { router, projections } = ExpertLayer::from_model_config(config)?;
    let create_input = |row_count: usize, column_count| {
        let values = RngKey::new(0).sample_uniform(row_count * column_count, 1.7);
        device.upload(&Vec::from_iter(values.into_iter().map(bf16::from_f32)), column_count)
    };
    let mut rows = Vec::new();
    for ExpertProjection { name, shape } in projections {
        let mut weights = device.allocate_matrix(shape, WeightFormat::Nvfp4)?;
        device.randomize_matrix(&mut weights, RngKey::new(1), 0.02)?;
        for token_count in TOKEN_COUNTS {
            let logit_count = router.expert_count.next_multiple_of(WIDTH_ALIGNMENT);
            let logits = device.upload(&RngKey::new(2).sample_uniform(token_count * logit_count, 1.0), logit_count)?;
            let routing = device.route_by_softmax(&logits, router)?;
            let measure_microseconds = |transposed: bool| -> Result<f64> {
                let size_k = if transposed { shape.row_count } else { shape.column_count };
                let input = create_input(routing.routed_token_count(), size_k)?;
                let create_gemm =
                    || Gemm { transposed, routing: Some(&routing), ..Gemm::new_forward(&input, &weights) };
                Ok(measure_median_seconds(device, run_count, || device.run_gemm(create_gemm()).map(drop))? * 1e6)
            };
            let forward = measure_microseconds(false)?;
            let backward = measure_microseconds(true)?;
            let label = format!("expert GEMM, {name}, {token_count} tokens");
            rows.push(TableRow::new(label, format!("{forward:.0} us forward, {backward:.0} us backward")));
        }
    }
    Ok(rows)
}
