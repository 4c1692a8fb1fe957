//! Embeds every file under `kernels/` in the crate, so that NVRTC can compile the kernels at run time.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

fn list_files(directory: &Path) -> io::Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for entry in fs::read_dir(directory)? {
        let path = entry?.path();
        if path.is_dir() {
            paths.extend(list_files(&path)?);
        } else if path.extension().is_some_and(|extension| extension == "cu" || extension == "cuh") {
            paths.push(path);
        }
    }
    Ok(paths)
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=kernels");
    let mut paths = list_files(Path::new("kernels"))?;
    // The sources are part of the cache key, so their order must not depend on the file system.
    paths.sort();
    let mut entries = String::new();
    for path in paths {
        let name = path.strip_prefix("kernels")?;
        entries += &format!(r#"({name:?}, include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/", {path:?}))),"#);
    }
    fs::write(Path::new(&env::var("OUT_DIR")?).join("kernel_sources.rs"), format!("&[{entries}]"))?;
    Ok(())
}
