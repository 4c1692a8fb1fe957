//! The launches and temporary buffers of GQA.

use ops::{AttentionInputs, AttentionOps, AttentionOutput, Batch, GqaConfig, Result, TensorOps, bf16};

use super::kernels::{
    AttentionBackwardDkvArguments, AttentionBackwardDqArguments, AttentionProgram, AttentionVariant,
    DECODE_CONSUMER_WARP_COUNT, DECODE_PRODUCER_WARP_COUNT, DecodeAttentionArguments, MergeAttentionStatesArguments,
    PrefillAttentionArguments, ReduceDkvPartialsArguments, SplitStates,
};
use crate::batch::{AttentionSchedule, BackwardPlan, DecodeCapacity, DecodePlan, WARP_ROWS, get_backward_warp_count};
use crate::device::{Cuda, Tensor};
use crate::runtime::{DevicePointer, DevicePointerMut, LaunchConfig, Target};

/// The block size of `merge_attention_states` and `reduce_dkv_partials`.
const REDUCTION_THREAD_COUNT: usize = 256;

/// Returns the number of `f32` elements in the softmax states of all KV splits; see `attention/decode.cu`.
fn count_split_state_elements(capacity: DecodeCapacity, config: GqaConfig) -> usize {
    capacity.max_split_count * config.query_head_count * (config.head_dim + 4)
}

/// Returns the size of the temporary buffers of [`AttentionOps::attention_forward`].
pub fn get_forward_workspace_bytes(batch: &Batch, config: GqaConfig, max_sequence_length: usize) -> usize {
    DecodeCapacity::for_batch(batch, config, max_sequence_length)
        .map_or(0, |capacity| count_split_state_elements(capacity, config) * size_of::<f32>())
}

/// Returns the size of the task tables and temporary buffers of [`AttentionOps::attention_backward`] on Hopper.
pub fn get_backward_workspace_bytes(batch: &Batch, config: GqaConfig) -> usize {
    let plan = BackwardPlan::new(&batch.segments, config, get_backward_warp_count(Target::HOPPER));
    let delta_count = batch.tokens.len() * config.query_head_count;
    plan.get_table_bytes() + (delta_count + plan.count_partial_rows() * config.kv_width()) * size_of::<f32>()
}

fn launch_decode_attention(
    device: &Cuda,
    result: &mut AttentionOutput<Cuda>,
    inputs: &AttentionInputs<Cuda>,
    plan: &DecodePlan,
) -> Result<()> {
    let AttentionInputs { config, queries, kv_cache, metadata, page_table } = *inputs;
    let AttentionOutput { output, logsumexp } = result;
    let token_count = metadata.token_count();
    let max_split_count = plan.capacity.max_split_count;
    let program = AttentionProgram { variant: AttentionVariant::Decode, head_dim: config.head_dim };
    let format_shape = || format!("{token_count} tokens");
    let heads = config.into();
    let states = device.allocate_uninitialized::<f32>(1, count_split_state_elements(plan.capacity, config))?;
    let splits = SplitStates { states: DevicePointerMut::new(&states), split_offsets: metadata.schedule_table() };

    let launch = LaunchConfig::new(
        (2 * device.sm_count()).min(max_split_count * config.kv_head_count),
        32 * (DECODE_CONSUMER_WARP_COUNT + DECODE_PRODUCER_WARP_COUNT),
    );
    let arguments = DecodeAttentionArguments {
        output,
        logsumexp,
        queries,
        kv_cache,
        tasks: &plan.tasks,
        task_count: &plan.task_count,
        page_table,
        splits,
        heads,
    };
    device.launch_labeled_kernel(program, launch, arguments, format_shape)?;

    if max_split_count > token_count {
        let blocks_per_token = (config.query_width() / 2).div_ceil(REDUCTION_THREAD_COUNT);
        let launch =
            LaunchConfig::with_grid([token_count, blocks_per_token, 1], REDUCTION_THREAD_COUNT).with_shared_bytes(0);
        let arguments = MergeAttentionStatesArguments { output, logsumexp, splits, heads };
        device.launch_labeled_kernel(program, launch, arguments, format_shape)?;
    }
    Ok(())
}

impl AttentionOps for Cuda {
    fn attention_forward(&self, inputs: AttentionInputs<Self>) -> Result<AttentionOutput<Self>> {
        let AttentionInputs { config, queries, kv_cache, metadata, page_table } = inputs;
        let token_count = metadata.token_count();
        let mut result = AttentionOutput {
            output: self.allocate_uninitialized(token_count, config.query_width())?,
            logsumexp: self.allocate_uninitialized(token_count, config.query_head_count)?,
        };
        match metadata.schedule() {
            &AttentionSchedule::Prefill { warp_count, block_count, .. } => {
                let program =
                    AttentionProgram { variant: AttentionVariant::Prefill { warp_count }, head_dim: config.head_dim };
                let launch = LaunchConfig::new(block_count * config.kv_head_count, 32 * warp_count);
                let arguments = PrefillAttentionArguments {
                    output: &mut result.output,
                    logsumexp: &mut result.logsumexp,
                    queries,
                    kv_cache,
                    query_blocks: metadata.schedule_table(),
                    page_table,
                    heads: config.into(),
                };
                self.launch_labeled_kernel(program, launch, arguments, || format!("{token_count} tokens"))?;
            }
            AttentionSchedule::Decode(plan) => launch_decode_attention(self, &mut result, &inputs, plan)?,
            AttentionSchedule::Mla => panic!("attention_forward needs a batch that was uploaded for GQA, not MLA"),
        }
        Ok(result)
    }

    fn attention_backward(
        &self,
        output_gradient: &Tensor<bf16>,
        AttentionOutput { output, logsumexp }: &AttentionOutput<Self>,
        AttentionInputs { config, queries, kv_cache, metadata, page_table }: AttentionInputs<Self>,
    ) -> Result<Tensor<bf16>> {
        let tables = metadata.get_or_upload_backward_tables(self, config)?;
        let token_count = metadata.token_count();
        let mut qkv_gradient = self.allocate_uninitialized(token_count, config.query_width() + config.kv_width())?;
        let mut negative_deltas = self.allocate_uninitialized(token_count, config.query_head_count)?;
        let mut partials = self.allocate_uninitialized(tables.partial_row_count, config.kv_width())?;
        let warp_count = get_backward_warp_count(self.target());
        let heads = config.into();

        let program = AttentionProgram { variant: AttentionVariant::BackwardDq, head_dim: config.head_dim };
        let task_count = tables.query_blocks.row_count() * config.kv_head_count;
        // The blocks are persistent, and eight warps use all registers of an SM.
        let launch = LaunchConfig::new(task_count.min(self.sm_count() * 8 / warp_count), 32 * warp_count);
        let arguments = AttentionBackwardDqArguments {
            qkv_gradient: &mut qkv_gradient,
            negative_deltas: &mut negative_deltas,
            output_gradient,
            output,
            logsumexp,
            queries,
            kv_cache,
            query_blocks: DevicePointer::new(&tables.query_blocks),
            task_count,
            page_table,
            heads,
        };
        self.launch_labeled_kernel(program, launch, arguments, String::new)?;

        let program = AttentionProgram { variant: AttentionVariant::BackwardDkv, head_dim: config.head_dim };
        let tasks = DevicePointer::new(&tables.key_tasks);
        let task_count = tables.key_tasks.row_count();
        let block_count = task_count * config.kv_head_count;
        let arguments = AttentionBackwardDkvArguments {
            partials: &mut partials,
            negative_deltas: &negative_deltas,
            output_gradient,
            logsumexp,
            queries,
            kv_cache,
            tasks,
            launch_order: &tables.launch_order,
            heads,
        };
        self.launch_labeled_kernel(program, LaunchConfig::new(block_count, 32 * warp_count), arguments, String::new)?;

        // A thread reduces eight elements of a key or value.
        let blocks_per_task = 2 * warp_count * WARP_ROWS * config.head_dim / 8 / REDUCTION_THREAD_COUNT;
        let launch =
            LaunchConfig::with_grid([block_count, blocks_per_task, 1], REDUCTION_THREAD_COUNT).with_shared_bytes(0);
        let arguments = ReduceDkvPartialsArguments {
            qkv_gradient: &mut qkv_gradient,
            partials: &partials,
            tasks,
            task_count,
            heads,
        };
        self.launch_labeled_kernel(program, launch, arguments, String::new)?;
        Ok(qkv_gradient)
    }
}
