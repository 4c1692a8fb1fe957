//! Timing asynchronous device work.

use std::time::Instant;

use anyhow::Result;
use ops::Device;

/// Waits until `device` has finished all submitted work, and returns the seconds since `start`.
pub fn measure_seconds_since(device: &impl Device, start: Instant) -> Result<f64> {
    // A download synchronizes the device.
    device.download(&device.allocate_zeros::<u32>(1, 1)?)?;
    Ok(start.elapsed().as_secs_f64())
}
