//! The environment variables with which torchrun, Ray and `srun` tell a process its rank.

use std::time::Duration;

use ops::Shard;

use crate::error::LauncherError;

const DEFAULT_PORT: usize = 29500;
const DEFAULT_TIMEOUT_SECONDS: usize = 300;
const MAX_WORLD_SIZE: usize = 4096;

/// The names under which one launcher exports the rank.
struct VariableNames {
    world_size: &'static str,
    rank: &'static str,
    local_rank: &'static str,
}

const TORCHRUN_NAMES: VariableNames =
    VariableNames { world_size: "WORLD_SIZE", rank: "RANK", local_rank: "LOCAL_RANK" };
const SLURM_NAMES: VariableNames =
    VariableNames { world_size: "SLURM_STEP_NUM_TASKS", rank: "SLURM_PROCID", local_rank: "SLURM_LOCALID" };

/// The rank that a launcher assigned to this process, and the address of the rendezvous.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LauncherEnvironment {
    /// The global rank and the world size.
    pub rank: Shard,
    /// The rank within this node.
    pub local_rank: usize,
    /// The host on which rank 0 listens.
    pub(crate) host: String,
    pub(crate) port: u16,
    /// How long a rank may take to connect, or stay unresponsive.
    pub(crate) timeout: Duration,
}

impl LauncherEnvironment {
    /// Reads the variables of torchrun and Ray, or else those of `srun`. Returns `None` for a single process.
    pub fn from_environment() -> Result<Option<Self>, LauncherError> {
        Self::from_variables(|name| std::env::var(name).ok())
    }

    fn from_variables(get_variable: impl Fn(&str) -> Option<String>) -> Result<Option<Self>, LauncherError> {
        let get_text = |name| get_variable(name).map(|text| text.trim().to_owned()).filter(|text| !text.is_empty());
        let get_number = |name| {
            let parse_number =
                |value: String| value.parse::<usize>().or(Err(LauncherError::NotANumber { name, value }));
            get_text(name).map(parse_number).transpose()
        };
        let is_torchrun =
            get_text("RANK").is_some() || (get_text("WORLD_SIZE").is_some() && get_text("SLURM_PROCID").is_none());
        let names = if is_torchrun { TORCHRUN_NAMES } else { SLURM_NAMES };
        let Some(world_size) = get_number(names.world_size)? else { return Ok(None) };
        if world_size == 1 || get_number("WORLD_SIZE") == Ok(Some(1)) {
            return Ok(None);
        }
        if world_size > MAX_WORLD_SIZE {
            let name = names.world_size;
            return Err(LauncherError::TooManyRanks { name, world_size, max_world_size: MAX_WORLD_SIZE });
        }
        let rank = get_number(names.rank)?.ok_or(LauncherError::MissingVariable { name: names.rank, world_size })?;
        if rank >= world_size {
            return Err(LauncherError::RankOutOfRange { name: names.rank, rank, world_size });
        }
        let host = get_text("MASTER_ADDR").or_else(|| get_text("SLURM_STEP_NODELIST").as_deref().map(get_first_node));
        // Under torchrun, its own store listens on MASTER_PORT.
        let port_offset = usize::from(get_text("TORCHELASTIC_RUN_ID").is_some());
        let port = get_number("MASTER_PORT")?.unwrap_or(DEFAULT_PORT).saturating_add(port_offset);
        let timeout_seconds = get_number("HALFBYTE_RANK_TIMEOUT")?.unwrap_or(DEFAULT_TIMEOUT_SECONDS).clamp(2, 1 << 20);
        Ok(Some(Self {
            rank: Shard { index: rank, count: world_size },
            local_rank: get_number(names.local_rank)?.unwrap_or(rank),
            host: host.ok_or(LauncherError::MissingVariable { name: "MASTER_ADDR", world_size })?,
            port: u16::try_from(port).ok().filter(|&port| port > 0).ok_or(LauncherError::InvalidPort { port })?,
            timeout: Duration::from_secs(timeout_seconds as u64),
        }))
    }
}

/// Returns the first host of a Slurm node list such as `gpu[03-05,09],other`.
fn get_first_node(node_list: &str) -> String {
    let Some((prefix, ranges)) = node_list.split_once('[').filter(|(prefix, _)| !prefix.contains(',')) else {
        return node_list.split(',').next().unwrap_or_default().to_owned();
    };
    let (ranges, suffix) = ranges.split_once(']').unwrap_or((ranges, ""));
    [prefix, ranges.split([',', '-']).next().unwrap_or_default(), &get_first_node(suffix)].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_variables(variables: &str) -> Result<Option<LauncherEnvironment>, LauncherError> {
        let get_pairs = || variables.split(' ').filter_map(|pair| pair.split_once('='));
        LauncherEnvironment::from_variables(|name| {
            get_pairs().find(|(key, _)| *key == name).map(|(_, value)| value.to_owned())
        })
    }

    #[test]
    fn variables_of_each_launcher_give_the_rank() {
        const SRUN: &str =
            "SLURM_STEP_NUM_TASKS=16 SLURM_PROCID=11 SLURM_LOCALID=3 SLURM_STEP_NODELIST=gpu-[07-08,11],b";
        const RAY: &str = "RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 MASTER_ADDR=head MASTER_PORT=4000";
        for (variables, expected) in [
            (RAY.into(), (5, 8, 1, "head", 4000)),
            (format!("{RAY} TORCHELASTIC_RUN_ID=none {SRUN}"), (5, 8, 1, "head", 4001)),
            (SRUN.into(), (11, 16, 3, "gpu-07", 29500)),
            (format!("{SRUN} WORLD_SIZE=16 MASTER_ADDR=head"), (11, 16, 3, "head", 29500)),
        ] {
            let LauncherEnvironment { rank, local_rank, host, port, .. } =
                parse_variables(&variables).unwrap().unwrap();
            assert_eq!((rank.index, rank.count, local_rank, &*host, port), expected, "{variables}");
        }
        assert_eq!(["a", "a,b[1-2]", "r[1-2]n[03,05]x,c"].map(get_first_node), ["a", "a", "r1n03x"]);
    }

    #[test]
    fn single_process_has_no_launcher_environment() {
        // A batch script has the task count of its job, but is one process.
        for variables in ["", "RANK=0 WORLD_SIZE=1", "SLURM_NTASKS=8 SLURM_PROCID=0", "WORLD_SIZE="] {
            assert_eq!(parse_variables(variables), Ok(None), "{variables}");
        }
    }

    #[test]
    fn invalid_variables_are_named() {
        for (variables, expected) in [
            ("WORLD_SIZE=2", "RANK is not set"),
            ("RANK=0 WORLD_SIZE=two", "not a number"),
            ("RANK=2 WORLD_SIZE=2", "RANK is 2"),
            ("RANK=2 WORLD_SIZE=5000", "WORLD_SIZE is 5000"),
            ("RANK=0 WORLD_SIZE=2", "MASTER_ADDR is not set"),
            ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=70000", "MASTER_PORT"),
        ] {
            assert!(parse_variables(variables).unwrap_err().to_string().contains(expected), "{variables}");
        }
    }
}
