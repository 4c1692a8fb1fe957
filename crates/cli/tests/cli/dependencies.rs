//! Constraints on the workspace's dependency graph.

use std::collections::BTreeSet;

/// Returns `root` and its transitive dependencies in `Cargo.lock`, which includes those of all targets and features.
fn collect_dependencies(root: &str) -> BTreeSet<String> {
    let lock_file: toml::Table = include_str!("../../../../Cargo.lock").parse().unwrap();
    let packages = lock_file["package"].as_array().unwrap();
    let mut visited = BTreeSet::new();
    let mut pending = vec![root];
    while let Some(name) = pending.pop() {
        if !visited.insert(name.to_owned()) {
            continue;
        }
        let versions = packages.iter().filter(|package| package["name"].as_str() == Some(name));
        let dependencies = versions.filter_map(|package| package.get("dependencies")?.as_array()).flatten();
        // An entry is a name, followed by a version if the package has several.
        pending.extend(dependencies.map(|entry| entry.as_str().unwrap().split(' ').next().unwrap()));
    }
    visited
}

#[test]
fn server_depends_on_neither_parquet_nor_the_nes_emulator() {
    let server_dependencies = collect_dependencies("halfbyte-server");
    let cli_dependencies = collect_dependencies("halfbyte");
    assert!(server_dependencies.contains("halfbyte-engine"));
    for name in ["parquet", "tetanes-core"] {
        assert!(cli_dependencies.contains(name), "{name}");
        assert!(!server_dependencies.contains(name), "{name}");
    }
}
