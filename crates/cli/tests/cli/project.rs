//! A temporary working directory in which tests run the `halfbyte` binary.

use std::collections::BTreeMap;
use std::fs;
use std::net::TcpListener;
use std::path::PathBuf;
use std::process::{Child, Command, Output, Stdio};

use serde_json::{Value, json};
use tempfile::TempDir;

/// A working directory with a tiny model in `model`, data in `data.jsonl` and a run file `run.toml`.
pub struct Project {
    pub directory: TempDir,
    /// The value of `--device`.
    pub device: &'static str,
    /// The value of `HALFBYTE_CPU`.
    pub cpu_kernels: Option<&'static str>,
}

pub const RUN_FILE: &str = r#"
model = "model"
out = "out"
steps = 3

[lora]
rank = 4

[optim]
lr = 3e-3

[data]
train = "data.jsonl"
eval = "data.jsonl"
system = "w5"

[rl]
prompts = 4
max_tokens = 6
"#;

/// The weights of the final adapter, relative to a run directory.
pub const ADAPTER_WEIGHTS: &str = "adapter/adapter_model.safetensors";

/// Returns [`RUN_FILE`] with its `[rl]` table replaced by an `[sft]` table that contains `sft_keys`.
pub fn create_sft_run_file(sft_keys: &str) -> String {
    format!("{}[sft]\n{sft_keys}", RUN_FILE.split("[rl]").next().unwrap())
}

impl Project {
    pub fn new(device: &'static str) -> Self {
        Self::with_config(device, &testkit::create_config("granitemoe"))
    }

    pub fn from_family(family: &str) -> Self {
        Self::with_config("cpu", &testkit::create_config(family))
    }

    /// Creates a project with a vocabulary of 16 tokens, a different one-token label for each prompt, and `sft.toml`.
    pub fn with_learnable_labels(device: &'static str, family: &str) -> Self {
        let mut config = testkit::create_config(family);
        config["vocab_size"] = json!(16);
        let project = Self::with_config(device, &config);
        let examples = (6..10).map(|id| json!({"prompt": format!("w{id}"), "label": format!("w{}", id + 5)}));
        project.write_jsonl("data.jsonl", examples);
        project.write_file("sft.toml", &create_sft_run_file("batch_size = 3"));
        project
    }

    /// Creates a project whose model can be sharded over several ranks.
    pub fn with_divisible_model(device: &'static str, family: &str) -> Self {
        Self::with_config(device, &testkit::create_divisible_config(family, false))
    }

    pub fn with_config(device: &'static str, config: &Value) -> Self {
        let project = Self { directory: TempDir::new().unwrap(), device, cpu_kernels: None };
        fs::rename(testkit::create_model_from_config(config).path(), project.get_path("model")).unwrap();
        // A model matches the empty label by stopping at once or by generating only special tokens, which is not rare.
        let examples = (6..10).map(|id| json!({"prompt": format!("w{id} w{}", id + 1), "label": ""}));
        project.write_file("data.jsonl", &format_jsonl(examples));
        project.write_file("run.toml", RUN_FILE);
        project
    }

    pub fn get_path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn write_file(&self, name: &str, text: &str) {
        fs::write(self.get_path(name), text).unwrap();
    }

    pub fn read_bytes(&self, name: &str) -> Vec<u8> {
        fs::read(self.get_path(name)).unwrap()
    }

    pub fn read_text(&self, name: &str) -> String {
        fs::read_to_string(self.get_path(name)).unwrap()
    }

    pub fn write_jsonl(&self, name: &str, values: impl IntoIterator<Item = Value>) {
        self.write_file(name, &format_jsonl(values));
    }

    pub fn read_json(&self, name: &str) -> Value {
        serde_json::from_str(&self.read_text(name)).unwrap()
    }

    pub fn edit_json(&self, name: &str, edit: impl FnOnce(&mut Value)) {
        let mut value = self.read_json(name);
        edit(&mut value);
        self.write_file(name, &value.to_string());
    }

    /// Returns the content of each file in `directory`, by file name.
    pub fn read_directory(&self, directory: &str) -> BTreeMap<PathBuf, Vec<u8>> {
        let entries = fs::read_dir(self.get_path(directory)).unwrap().map(Result::unwrap);
        entries.map(|entry| (entry.file_name().into(), fs::read(entry.path()).unwrap())).collect()
    }

    /// Asserts that `file` has the same bytes in both directories.
    #[track_caller]
    pub fn assert_same_file(&self, directories: [&str; 2], file: &str) {
        let [first, second] = directories.map(|directory| self.read_bytes(&format!("{directory}/{file}")));
        assert!(first == second, "{file} differs between {directories:?}");
    }

    pub fn read_metrics(&self, run_directory: &str) -> Vec<Value> {
        parse_jsonl(&self.read_text(&format!("{run_directory}/metrics.jsonl")))
    }

    /// Creates a command from `arguments`, which are separated by spaces.
    pub fn create_command(&self, arguments: &str) -> Command {
        let program = std::env::var_os("HALFBYTE_BIN").unwrap_or(env!("CARGO_BIN_EXE_halfbyte").into());
        let mut command = Command::new(program);
        command.current_dir(self.directory.path()).args(arguments.split(' '));
        command.envs(self.cpu_kernels.map(|kernels| ("HALFBYTE_CPU", kernels)));
        let has_device_option = !["report", "export", "play", "init"].iter().any(|name| arguments.starts_with(name));
        if has_device_option && !arguments.contains("--device") {
            command.args(["--device", self.device]);
        }
        command
    }

    /// Runs a command that must succeed, and returns its standard output.
    pub fn run_command(&self, arguments: &str) -> String {
        capture_stdout(&mut self.create_command(arguments))
    }

    /// Runs a command that must succeed, and parses its standard output as JSON Lines.
    pub fn run_json_command(&self, arguments: &str) -> Vec<Value> {
        parse_jsonl(&self.run_command(arguments))
    }

    /// Runs a command that must succeed, and returns its standard error.
    pub fn capture_log(&self, arguments: &str) -> String {
        capture_stderr(&mut self.create_command(arguments))
    }

    /// Runs a command that must fail, possibly after logging, and returns the last line of its standard error.
    pub fn capture_error_line(&self, arguments: &str) -> String {
        capture_failure_log(&mut self.create_command(arguments)).lines().last().unwrap().to_owned()
    }

    /// Returns the metrics that `eval` prints.
    pub fn evaluate_run(&self, arguments: &str) -> Value {
        self.run_json_command(&format!("eval {arguments}")).remove(0)
    }

    /// Returns the log-probabilities of a fixed sequence. `model_arguments` follows `--model`.
    pub fn score_fixed_sequence(&self, model_arguments: &str) -> Vec<f64> {
        self.write_jsonl("ids.jsonl", [json!({"input_ids": Vec::from_iter(5..45)})]);
        let mut scores = self.run_json_command(&format!("score --input ids.jsonl --model {model_arguments}"));
        serde_json::from_value(scores[0]["logprobs"].take()).unwrap()
    }

    /// Runs a command that must fail with an error that contains `expected`.
    #[track_caller]
    pub fn assert_rejected(&self, arguments: &str, expected: &str) {
        assert_rejected(&mut self.create_command(arguments), expected);
    }

    /// Starts processes as a launcher would. NCCL lets them share a GPU if each has its own host id.
    pub fn spawn_ranks(&self, world_size: usize, arguments: &str) -> Vec<Child> {
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let spawn_rank = |rank: usize| {
            let mut command = self.create_command(arguments);
            let numbers = [
                ("RANK", rank),
                ("WORLD_SIZE", world_size),
                ("LOCAL_RANK", 0),
                ("MASTER_PORT", port.into()),
                ("NCCL_HOSTID", rank),
            ];
            command.envs(numbers.map(|(name, number)| (name, number.to_string())));
            command.envs([("MASTER_ADDR", "127.0.0.1"), ("NCCL_SOCKET_IFNAME", "lo"), ("NCCL_IB_DISABLE", "1")]);
            command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
        };
        (0..world_size).map(spawn_rank).collect()
    }

    /// Runs a command on `world_size` ranks, which are threads on the CPU. Returns the standard output of all ranks.
    pub fn run_on_ranks(&self, world_size: usize, arguments: &str) -> String {
        if self.device == "cpu" {
            let option = if arguments.starts_with("train") { "parallel.gpus=" } else { "--gpus " };
            return self.run_command(&format!("{arguments} {option}{world_size}"));
        }
        let ranks = self.spawn_ranks(world_size, arguments);
        let outputs: Vec<_> = ranks.into_iter().map(|rank| rank.wait_with_output().unwrap()).collect();
        outputs.iter().for_each(|output| eprint!("{}", String::from_utf8_lossy(&output.stderr)));
        assert!(outputs.iter().all(|output| output.status.success()), "{arguments}");
        outputs.into_iter().map(|output| String::from_utf8(output.stdout).unwrap()).collect()
    }
}

pub fn run_successfully(command: &mut Command) -> Output {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    output
}

pub fn capture_stdout(command: &mut Command) -> String {
    String::from_utf8(run_successfully(command).stdout).unwrap()
}

pub fn capture_stderr(command: &mut Command) -> String {
    String::from_utf8(run_successfully(command).stderr).unwrap()
}

/// Runs a command that must exit with status 1, and returns its standard error.
pub fn capture_failure_log(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(1), "{command:?}: {log}");
    log
}

/// Sends the signal `name`, such as `TERM`, to a process that the test has started.
pub fn send_signal(name: &str, process: &Child) {
    run_successfully(Command::new("sh").args(["-c", &format!("kill -{name} {}", process.id())]));
}

/// Expects exit status 1, no standard output, and one line on standard error that contains `expected`.
#[track_caller]
pub fn assert_rejected(command: &mut Command, expected: &str) {
    let output = command.output().unwrap();
    let message = String::from_utf8(output.stderr).unwrap();
    let actual = (output.status.code(), output.stdout.len(), message.lines().count());
    assert_eq!(actual, (Some(1), 0, 1), "{command:?}: {message}");
    assert!(message.starts_with("error: "), "{command:?}: {message}");
    assert!(message.contains(expected), "{command:?}: expected {expected:?} in {message}");
}

pub fn format_jsonl(values: impl IntoIterator<Item = Value>) -> String {
    values.into_iter().map(|value| format!("{value}\n")).collect()
}

pub fn parse_jsonl(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Calls each function with the device name `cpu` and, if ignored tests are run, with `cuda`.
macro_rules! test_on_both_devices {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            #[test]
            fn cpu() {
                super::$test("cpu");
            }

            #[test]
            #[ignore = "needs a GPU"]
            fn gpu() {
                super::$test("cuda");
            }
        }
    )*};
}
pub(crate) use test_on_both_devices;
