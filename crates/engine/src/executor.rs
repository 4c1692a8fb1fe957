//! The driver's handle on all ranks: it sends each one its command, executes its own, and collects the replies.

use distributed::{ParallelConfig, ParallelRank, RpcChannel};
use model::Model;
use ops::Device;

use crate::command::{WorkerCommand, WorkerFailure, WorkerReply};
use crate::error::{Error, Result};
use crate::worker::Worker;

pub struct Executor<D: Device> {
    /// Rank 0's own worker.
    pub worker: Worker<D>,
    rpc: RpcChannel,
    /// A fatal command has failed, so other ranks may be waiting in a collective operation.
    is_out_of_step: bool,
}

impl<D: Device> Executor<D> {
    pub fn new(model: Model<D>, rpc: RpcChannel) -> Self {
        assert_eq!((rpc.rank().index, rpc.rank().count), (0, model.rank().config.world_size));
        Self { worker: Worker::new(model), rpc, is_out_of_step: false }
    }

    pub fn model(&self) -> &Model<D> {
        &self.worker.model
    }

    pub fn get_parallel_config(&self) -> ParallelConfig {
        self.model().rank().config
    }

    /// Executes the same command on every rank.
    pub fn broadcast_command(&mut self, command: WorkerCommand) -> Result<Vec<WorkerReply>> {
        self.execute_commands(|_| command.clone())
    }

    /// Executes `create_command(rank)` on every rank. Returns the replies in rank order, or the lowest rank's error.
    pub fn execute_commands(
        &mut self,
        create_command: impl FnMut(ParallelRank) -> WorkerCommand,
    ) -> Result<Vec<WorkerReply>> {
        if self.is_out_of_step {
            return Err(Error::RanksOutOfStep);
        }
        let mut commands: Vec<_> = self.model().rank().iter_ranks().map(create_command).collect();
        let peers = self.rpc.list_peers();
        // Every early return below leaves this set.
        self.is_out_of_step = !peers.is_empty();
        peers.iter().try_for_each(|&rank| self.rpc.send_message(rank, &commands[rank]))?;

        let local_command = std::mem::replace(&mut commands[0], WorkerCommand::Idle);
        let is_failure_fatal = local_command.is_failure_fatal();
        let mut results = match self.worker.execute_command(local_command) {
            Err(error) if is_failure_fatal => return Err(self.rpc.get_peer_failure().map_or(error, Error::from)),
            result => vec![result],
        };
        for (rank, command) in commands.iter().enumerate().skip(1) {
            let reply: Result<_, WorkerFailure> = match peers.is_empty() {
                true => Ok(command.simulate_reply(self.model().config().vocab_size)),
                false => self.rpc.receive_message(rank)?,
            };
            results.push(reply.map_err(|WorkerFailure { kind, message }| Error::Worker { rank, kind, message }));
        }
        self.is_out_of_step = false;
        results.into_iter().collect()
    }

    /// Returns the free memory of the rank that has the least.
    pub fn get_available_bytes(&mut self) -> Result<usize> {
        let get_bytes = |reply| if let WorkerReply::AvailableBytes(bytes) = reply { Some(bytes) } else { None };
        Ok(self
            .broadcast_command(WorkerCommand::GetAvailableBytes)?
            .into_iter()
            .filter_map(get_bytes)
            .min()
            .unwrap_or(0))
    }
}

impl<D: Device> Drop for Executor<D> {
    /// Shuts the workers down. If they are out of step, they end when they lose their connection to this rank.
    fn drop(&mut self) {
        let has_workers = !self.rpc.list_peers().is_empty();
        if has_workers && !std::thread::panicking() && self.broadcast_command(WorkerCommand::Shutdown).is_ok() {
            self.rpc.report_success();
        }
    }
}
