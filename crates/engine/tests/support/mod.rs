//! Helpers that the `engine` and `operations` test targets share.

use std::path::PathBuf;

use common::RngKey;
use ops::bf16;

/// Opens a new device of the type under test.
pub type DeviceFactory<'a, D> = &'a (dyn Fn() -> D + Sync);

/// Turns functions of a [`DeviceFactory`] into tests: one that covers each CPU instruction set of this machine, and
/// two ignored ones for the GPU's native and portable kernels.
macro_rules! test_on_every_device {
    ($(#[$cpu_attribute:meta])? $test:ident) => {
        mod $test {
            #[test]
            $(#[$cpu_attribute])?
            fn cpu() {
                for isa in cpu::Isa::ALL.into_iter().filter(|&isa| cpu::Cpu::with_isa(isa).is_ok()) {
                    println!("{isa}");
                    super::$test(&|| cpu::Cpu::with_isa(isa).unwrap());
                }
            }

            #[test]
            #[ignore = "needs a GPU"]
            fn gpu() {
                super::$test(&|| cuda::Cuda::new().unwrap());
            }

            #[test]
            #[ignore = "needs a GPU"]
            fn gpu_portable() {
                super::$test(&|| cuda::Cuda::portable().unwrap());
            }
        }
    };
    ($($test:ident),* $(,)?) => { $(test_on_every_device!($test);)* };
}
pub(crate) use test_on_every_device;

/// The vocabulary size of the models of `testkit`.
pub const VOCAB_SIZE: usize = 99;

pub fn sample_token_ids(key: RngKey, count: usize) -> Vec<u32> {
    (0..count as u64).map(|index| key.fold_in(index).sample_below(VOCAB_SIZE as u64) as u32).collect()
}

pub fn convert_to_f32(values: &[bf16]) -> Vec<f32> {
    values.iter().map(|value| value.to_f32()).collect()
}

/// Returns the L2 norm of `actual - expected`, divided by that of `expected`.
pub fn compute_relative_error(actual: &[f32], expected: &[f32]) -> f64 {
    assert_eq!(actual.len(), expected.len());
    let squared_error: f64 =
        actual.iter().zip(expected).map(|(actual, expected)| f64::from(actual - expected).powi(2)).sum();
    (squared_error / expected.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>()).sqrt()
}

pub fn get_oracle_directory() -> PathBuf {
    std::env::var_os("HALFBYTE_ORACLES").expect("HALFBYTE_ORACLES must be set").into()
}
