//! Collectives with a fixed summation order, built on a communicator's all-to-all.
//!
//! An all-reduce is a reduce-scatter followed by an all-gather: each rank receives all partial sums of some rows, adds
//! them in rank order, and sends the result to the other ranks. A row's result therefore depends neither on its index
//! in the batch nor on its data-parallel rank.

use std::ops::Range;

use ops::{AllToAll, Communicator, Device, Element, ReceiveOp, Result, SendOp, Shard, Tensor, bf16};

use crate::process_group::ParallelRank;
use crate::sharding::ShardedTensorSpec;

/// An element type that ranks can exchange and sum.
pub trait Reducible: Element {
    /// Runs `transfers` on the communicator of `device`.
    fn run_all_to_all<D: Device>(device: &D, transfers: AllToAll<D, Self>) -> Result<()>;
    /// Sums the `partial_count` equal row blocks of `partials`, in order.
    fn reduce_partials<D: Device>(
        device: &D,
        partials: &Tensor<D, Self>,
        partial_count: usize,
    ) -> Result<Tensor<D, Self>>;
}

impl Reducible for bf16 {
    fn run_all_to_all<D: Device>(device: &D, transfers: AllToAll<D, Self>) -> Result<()> {
        get_communicator(device).all_to_all_bf16(device, transfers)
    }

    fn reduce_partials<D: Device>(
        device: &D,
        partials: &Tensor<D, Self>,
        partial_count: usize,
    ) -> Result<Tensor<D, Self>> {
        device.reduce_partials(partials, partial_count)
    }
}

impl Reducible for f32 {
    fn run_all_to_all<D: Device>(device: &D, transfers: AllToAll<D, Self>) -> Result<()> {
        get_communicator(device).all_to_all_f32(device, transfers)
    }

    fn reduce_partials<D: Device>(
        device: &D,
        partials: &Tensor<D, Self>,
        partial_count: usize,
    ) -> Result<Tensor<D, Self>> {
        device.reduce_partials_f32(partials, partial_count)
    }
}

fn get_communicator<D: Device>(device: &D) -> &dyn Communicator<D> {
    device.communicator().expect("a device of a job with several ranks has a communicator")
}

/// Rows of `source` to send to the global rank `peer`.
struct RowSend<'a, D: Device, T: Element> {
    peer: usize,
    source: &'a Tensor<D, T>,
    rows: Range<usize>,
}

/// A number of rows to receive from the global rank `peer`.
struct RowReceive {
    peer: usize,
    row_count: usize,
}

/// Sends rows of `column_count` elements, and returns the received rows concatenated in the order of `row_receives`.
fn all_to_all<'a, D: Device, T: Reducible>(
    device: &D,
    column_count: usize,
    row_sends: impl IntoIterator<Item = RowSend<'a, D, T>>,
    row_receives: impl IntoIterator<Item = RowReceive>,
) -> Result<Tensor<D, T>> {
    let to_elements = |rows: Range<usize>| rows.start * column_count..rows.end * column_count;
    let sends: Vec<_> = row_sends
        .into_iter()
        .filter(|send| !send.rows.is_empty())
        .map(|RowSend { peer, source, rows }| SendOp { peer, source, range: to_elements(rows) })
        .collect();
    let mut receives = Vec::new();
    let mut total_row_count = 0;
    for RowReceive { peer, row_count } in row_receives.into_iter().filter(|receive| receive.row_count > 0) {
        receives.push(ReceiveOp { peer, range: to_elements(total_row_count..total_row_count + row_count) });
        total_row_count += row_count;
    }
    let mut destination = device.allocate_uninitialized(total_row_count, column_count)?;
    if !sends.is_empty() || !receives.is_empty() {
        T::run_all_to_all(device, AllToAll { sends, receives, destination: &mut destination })?;
    }
    Ok(destination)
}

/// Returns the sends that give each rank of `group` its shard of the rows of `source`.
fn scatter_rows<'a, D: Device, T: Element>(group: &[usize], source: &'a Tensor<D, T>) -> Vec<RowSend<'a, D, T>> {
    let get_rows = |index| Shard { index, count: group.len() }.get_range(source.row_count());
    group.iter().enumerate().map(|(index, &peer)| RowSend { peer, source, rows: get_rows(index) }).collect()
}

/// Runs `sends`, after which each rank of `group` holds one partial sum of its shard of `row_count` rows from each of
/// `senders`. Sums them in that order, and all-gathers the shards within `group`.
fn reduce_scatter_and_all_gather<D: Device, T: Reducible>(
    device: &D,
    rank: ParallelRank,
    group: &[usize],
    row_count: usize,
    sends: Vec<RowSend<D, T>>,
    senders: &[usize],
) -> Result<Tensor<D, T>> {
    let column_count = sends[0].source.column_count();
    let count_shard_rows = |index| Shard { index, count: group.len() }.get_range(row_count).len();
    let group_index = group.iter().position(|&peer| peer == rank.index).expect("the group contains this rank");
    let local_row_count = count_shard_rows(group_index);

    let receives = senders.iter().map(|&peer| RowReceive { peer, row_count: local_row_count });
    let mut local_sum = all_to_all(device, column_count, sends, receives)?;
    if local_row_count > 0 {
        local_sum = T::reduce_partials(device, &local_sum, senders.len())?;
    }
    if group.len() == 1 {
        return Ok(local_sum);
    }

    let sends = group.iter().map(|&peer| RowSend { peer, source: &local_sum, rows: 0..local_row_count });
    let receives =
        group.iter().enumerate().map(|(index, &peer)| RowReceive { peer, row_count: count_shard_rows(index) });
    all_to_all(device, column_count, sends, receives)
}

/// Returns the sum of `partial_sum` over the global ranks in `group`, added in that order.
pub fn all_reduce_ordered<D: Device, T: Reducible>(
    device: &D,
    rank: ParallelRank,
    group: &[usize],
    partial_sum: &Tensor<D, T>,
) -> Result<Tensor<D, T>> {
    reduce_scatter_and_all_gather(device, rank, group, partial_sum.row_count(), scatter_rows(group, partial_sum), group)
}

/// Returns the sum of `partial_sum`, which has one row per token, over the TP group of `rank`.
pub fn all_reduce_tensor_parallel<D: Device>(
    device: &D,
    rank: ParallelRank,
    partial_sum: Tensor<D, bf16>,
) -> Result<Tensor<D, bf16>> {
    match rank.config.tp_size {
        1 => Ok(partial_sum),
        _ => all_reduce_ordered(device, rank, &rank.get_tp_group(), &partial_sum),
    }
}

/// Concatenates the `local_tokens` of all data-parallel ranks in the expert group of `rank`.
///
/// `dp_token_counts` has the row count of every data-parallel rank. Returns `None` if the expert group contains only
/// one, in which case the result would equal `local_tokens`.
pub fn all_gather_tokens<D: Device>(
    device: &D,
    rank: ParallelRank,
    local_tokens: &Tensor<D, bf16>,
    dp_token_counts: &[usize],
) -> Result<Option<Tensor<D, bf16>>> {
    if rank.config.expert_group_size() <= rank.config.tp_size {
        return Ok(None);
    }
    let peers = rank.iter_expert_group().filter(|peer| peer.tp_rank() == rank.tp_rank());
    let local_rows = 0..local_tokens.row_count();
    let sends = peers.clone().map(|peer| RowSend { peer: peer.index, source: local_tokens, rows: local_rows.clone() });
    let receives = peers.map(|peer| RowReceive { peer: peer.index, row_count: dp_token_counts[peer.dp_rank().index] });
    all_to_all(device, local_tokens.column_count(), sends, receives).map(Some)
}

/// Returns, for the tokens of this data-parallel rank, the sum of `routed_output` over the expert group plus the sum of
/// `shared_output` over the TP group.
///
/// `routed_output` has one row per token of [`all_gather_tokens`]. The two are sent separately: if a rank added and
/// rounded them first, the result would depend on the token's data-parallel rank.
pub fn reduce_expert_outputs<D: Device>(
    device: &D,
    rank: ParallelRank,
    routed_output: &Tensor<D, bf16>,
    shared_output: Option<&Tensor<D, bf16>>,
    dp_token_counts: &[usize],
) -> Result<Tensor<D, bf16>> {
    let tp_group = rank.get_tp_group();
    let mut sends = Vec::new();
    let mut senders = Vec::new();
    let mut first_row = 0;
    // In rank order, the TP shards of each data-parallel rank's tokens are consecutive rows of `routed_output`.
    for peer in rank.iter_expert_group() {
        let row_count = peer.tp_rank().get_range(dp_token_counts[peer.dp_rank().index]).len();
        sends.push(RowSend { peer: peer.index, source: routed_output, rows: first_row..first_row + row_count });
        senders.push(peer.index);
        first_row += row_count;
    }
    if let Some(shared_output) = shared_output {
        sends.extend(scatter_rows(&tp_group, shared_output));
        senders.extend(&tp_group);
    }
    reduce_scatter_and_all_gather(device, rank, &tp_group, dp_token_counts[rank.dp_rank().index], sends, &senders)
}

/// Assembles the global tensor of `spec` from every rank's `local_shard`. All ranks must call this; rank 0 gets the
/// values, and the others an empty vector.
pub fn gather_to_driver<D: Device>(
    device: &D,
    rank: ParallelRank,
    spec: &ShardedTensorSpec,
    local_shard: &Tensor<D, f32>,
) -> Result<Vec<f32>> {
    if !spec.is_sharded(rank) {
        return if rank.is_driver() { device.download(local_shard) } else { Ok(Vec::new()) };
    }
    let row_count = local_shard.row_count();
    let mut global_values = vec![0.0; if rank.is_driver() { spec.get_global_shape().element_count() } else { 0 }];
    // Shards are sent one by one, so that the driver's device needs memory for only one.
    for sender in rank.iter_ranks().filter(|&sender| spec.is_first_replica(sender)) {
        let send = (sender == rank).then_some(RowSend { peer: 0, source: local_shard, rows: 0..row_count });
        let receive = rank.is_driver().then_some(RowReceive { peer: sender.index, row_count });
        let shard = all_to_all(device, local_shard.column_count(), send, receive)?;
        if rank.is_driver() {
            let mut remaining_values = &device.download(&shard)?[..];
            for range in spec.get_local_element_ranges(sender) {
                let values = remaining_values.split_off(..range.len()).expect("the ranges add up to the shard's size");
                global_values[range].copy_from_slice(values);
            }
        }
    }
    Ok(global_values)
}
