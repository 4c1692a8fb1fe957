//! The reduction of the partial sums that a rank receives.

use common::RngKey;
use ops::Device;

use crate::fixtures::sample_bf16;
use crate::reference::sum_rows;
use crate::support::{DeviceFactory, test_on_every_device};

test_on_every_device!(partials_are_reduced_in_rank_order);

fn partials_are_reduced_in_rank_order<D: Device>(open_device: DeviceFactory<D>) {
    const PARTIAL_COUNT: usize = 7;
    const ROW_COUNT: usize = 3;
    let device = open_device();

    let column_count = 4160;
    let values = sample_bf16(1, PARTIAL_COUNT * ROW_COUNT * column_count);
    let actual = device.reduce_partials(&device.upload(&values, column_count).unwrap(), PARTIAL_COUNT).unwrap();
    let list_rows = |row| (row..PARTIAL_COUNT * ROW_COUNT).step_by(ROW_COUNT).collect();
    assert!(device.download(&actual).unwrap() == sum_rows(&values, column_count, ROW_COUNT, list_rows));

    let partial_size = ROW_COUNT * 5;
    let values = RngKey::new(2).sample_uniform(PARTIAL_COUNT * partial_size, 1.0);
    let actual = device.reduce_partials_f32(&device.upload(&values, 5).unwrap(), PARTIAL_COUNT).unwrap();
    let expected: Vec<f32> =
        (0..partial_size).map(|index| values[index..].iter().step_by(partial_size).sum()).collect();
    assert_eq!(device.download(&actual).unwrap(), expected);
}
