//! Times the quantizer on one thread, on the bf16 matrices of a safetensors file. `peers.py` creates the file and runs
//! this benchmark.

use std::hint::black_box;
use std::time::Instant;

use half::bf16;
use halfbyte_nvfp4::{Recipe, quantize};
use safetensors::SafeTensors;

fn main() {
    let Some(path) = std::env::args().find(|argument| argument.ends_with(".safetensors")) else {
        return println!("run benches/peers.py, or pass a safetensors file of bf16 matrices");
    };
    let bytes = std::fs::read(path).unwrap();
    for (name, matrix) in SafeTensors::deserialize(&bytes).unwrap().iter() {
        let values: Vec<bf16> = bytemuck::pod_collect_to_vec(matrix.data());
        for recipe in [Recipe::Plain, Recipe::default()] {
            let measure_time = |_| {
                let start = Instant::now();
                black_box(quantize(black_box(&values), recipe).unwrap());
                start.elapsed()
            };
            let min_time = (0..50).map(measure_time).min().unwrap();
            println!("{name}  halfbyte, {recipe}: {:.2} ms", min_time.as_secs_f64() * 1e3);
        }
    }
}
