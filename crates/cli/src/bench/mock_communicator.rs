//! A communicator for rank 0 of a job whose other ranks do not exist, so that one device can time its shard.
//!
//! Activations from other ranks are random values of the real size. So the local experts get their fraction of the
//! tokens of every data-parallel rank, and every kernel has its real shape, but log-probabilities are meaningless.
//! Parameters and their gradients are received as this rank sent them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use clap::{Args, value_parser};
use common::RngKey;
use ops::{AllToAll, Communicator, Element, Result, Shard, Tensor, bf16};

use super::backend::BenchDevice;

/// The alignment, in elements, of the offset at which a transfer starts to read the noise.
const NOISE_ALIGNMENT: usize = 8;
/// The number of random values. No row length divides it, so rows do not repeat.
const NOISE_LENGTH: usize = NOISE_ALIGNMENT * 2_000_003;

/// The cost model of a collective operation.
#[derive(Args, Clone, Copy)]
pub struct LinkOptions {
    /// With several GPUs, the bandwidth of each GPU in each direction that the projection assumes
    #[arg(long, value_name = "GB/S", default_value_t = 300, value_parser = value_parser!(u32).range(1..))]
    pub link_speed: u32,
    /// With several GPUs, the latency in microseconds that the projection adds to each collective operation
    #[arg(long, value_name = "US", default_value_t = 15, value_parser = value_parser!(u32).range(..=1_000_000))]
    pub link_latency: u32,
}

pub struct MockCommunicator<D: BenchDevice> {
    world_size: usize,
    noise: Tensor<D, bf16>,
    call_count: AtomicU64,
    link: LinkOptions,
    simulates_link: Arc<AtomicBool>,
}

impl<D: BenchDevice> MockCommunicator<D> {
    /// Creates rank 0 of `world_size`. While `simulates_link` is set, transfers take the time that `link` implies.
    pub fn new(device: &D, world_size: usize, link: LinkOptions, simulates_link: Arc<AtomicBool>) -> Result<Self> {
        let noise = Vec::from_iter(RngKey::new(0).sample_uniform(NOISE_LENGTH, 0.5).into_iter().map(bf16::from_f32));
        Ok(Self { world_size, noise: device.upload(&noise, 1)?, call_count: 0.into(), link, simulates_link })
    }

    fn simulate_transfer_time<T: Element>(&self, device: &D, transfers: &AllToAll<D, T>) -> Result<()> {
        if !self.simulates_link.load(Ordering::Relaxed) {
            return Ok(());
        }
        let remote_sends = transfers.sends.iter().filter(|send| send.peer > 0);
        let remote_receives = transfers.receives.iter().filter(|receive| receive.peer > 0);
        let sent_count: usize = remote_sends.map(|send| send.range.len()).sum();
        let received_count: usize = remote_receives.map(|receive| receive.range.len()).sum();
        // One gigabyte per second is one byte per nanosecond.
        let nanoseconds = (sent_count.max(received_count) * size_of::<T>()) as u64 / u64::from(self.link.link_speed);
        device
            .delay_operations(Duration::from_nanos(nanoseconds) + Duration::from_micros(self.link.link_latency.into()))
    }

    fn fill_with_noise(&self, device: &D, destination: &mut Tensor<D, bf16>) -> Result<()> {
        let rng_key = RngKey::new(self.call_count.fetch_add(1, Ordering::Relaxed));
        let mut noise_offset = NOISE_ALIGNMENT * rng_key.sample_below((NOISE_LENGTH / NOISE_ALIGNMENT) as u64) as usize;
        let mut filled_count = 0;
        while filled_count < destination.element_count() {
            let count = (destination.element_count() - filled_count).min(NOISE_LENGTH - noise_offset);
            device.copy_elements(destination, filled_count, &self.noise, noise_offset..noise_offset + count)?;
            noise_offset = 0;
            filled_count += count;
        }
        Ok(())
    }
}

impl<D: BenchDevice> Communicator<D> for MockCommunicator<D> {
    fn rank(&self) -> Shard {
        Shard { index: 0, count: self.world_size }
    }

    fn all_to_all_bf16(&self, device: &D, transfers: AllToAll<D, bf16>) -> Result<()> {
        self.simulate_transfer_time(device, &transfers)?;
        let AllToAll { sends, receives, destination } = transfers;
        self.fill_with_noise(device, destination)?;
        let local_sends = sends.into_iter().filter(|send| send.peer == 0);
        let local_receives = receives.into_iter().filter(|receive| receive.peer == 0);
        for (send, receive) in local_sends.zip(local_receives) {
            device.copy_elements(destination, receive.range.start, send.source, send.range)?;
        }
        Ok(())
    }

    fn all_to_all_f32(&self, device: &D, transfers: AllToAll<D, f32>) -> Result<()> {
        self.simulate_transfer_time(device, &transfers)?;
        let AllToAll { sends, receives, destination } = transfers;
        let Some(send) = sends.first() else {
            return device.write_tensor(destination, &vec![0.0; destination.element_count()]);
        };
        for receive in receives {
            for offset in receive.range.clone().step_by(send.range.len()) {
                let count = send.range.len().min(receive.range.end - offset);
                device.copy_elements(destination, offset, send.source, send.range.start..send.range.start + count)?;
            }
        }
        Ok(())
    }
}
