//! Tests of environments as a run uses them: deserialized from TOML, and run as tasks on the shared runtime.

use std::sync::Arc;

use anyhow::Result;
use common::{CancellationToken, ErrorKind, HasErrorKind, format_error_chain, get_runtime};
use futures_util::future::{join, try_join_all};
use halfbyte_envs::{Environment, EnvironmentConfig, Example, ResetOutput, StepOutput};
use serde_json::{Value, json};

const CLASSES_PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/environments/classes.py");

/// An environment with the example that it has validated.
struct Fixture {
    environment: Box<dyn Environment>,
    example: Example,
}

#[derive(Debug, PartialEq)]
struct EpisodeLog {
    initial_observation: String,
    steps: Vec<StepOutput>,
}

impl Fixture {
    /// `FILE` in `toml` is replaced with the path of `classes.py`.
    fn new(toml: &str, columns: Value) -> Result<Self> {
        let config: EnvironmentConfig = toml.replace("FILE", CLASSES_PATH).parse::<toml::Value>()?.try_into()?;
        let mut environment = config.create_environment()?;
        let example =
            Example { name: "line 1".into(), columns: columns.as_object().unwrap().clone(), ..Example::default() };
        environment.validate_examples(&[&example])?;
        Ok(Self { environment, example })
    }

    async fn start_episode(&self, cancellation_token: &CancellationToken) -> Result<ResetOutput> {
        Ok(self.environment.reset(&self.example, 7, cancellation_token).await?)
    }

    async fn run_actions(&self, actions: &[&str]) -> Result<EpisodeLog> {
        let ResetOutput { mut episode, observation } = self.start_episode(&CancellationToken::new()).await?;
        let mut steps = Vec::new();
        for action in actions {
            steps.push(episode.step(action).await?);
        }
        episode.close().await;
        Ok(EpisodeLog { initial_observation: observation, steps })
    }
}

fn run_episode(toml: &str, columns: Value, actions: &[&str]) -> Result<EpisodeLog> {
    get_runtime().block_on(Fixture::new(toml, columns)?.run_actions(actions))
}

/// Runs `episode_count` episodes of `actions`, each as a task.
fn run_episode_tasks(fixture: Fixture, episode_count: usize, actions: &'static [&str]) -> Vec<EpisodeLog> {
    let fixture = Arc::new(fixture);
    let tasks = std::iter::repeat_n(&fixture, episode_count)
        .cloned()
        .map(|fixture| get_runtime().spawn(async move { fixture.run_actions(actions).await.unwrap() }));
    get_runtime().block_on(try_join_all(tasks)).unwrap()
}

#[test]
fn game_rewards_sum_to_return_and_invalid_action_waits() {
    let log = run_episode("'nibble'", json!({"level": 0}), &["Run", "run", "run", "no action"]).unwrap();
    assert_eq!(log.initial_observation, "slow clear");
    assert_eq!(Vec::from_iter(log.steps.iter().map(|step| step.is_invalid)), [false, false, false, true]);
    let distance = log.steps[3].info["distance"].as_f64().unwrap();
    let seconds = log.steps[3].info["seconds"].as_f64().unwrap();
    assert!((log.steps.iter().map(|step| step.reward).sum::<f64>() - (distance - 0.005 * seconds)).abs() < 1e-12);
    for level in [json!(" 0"), json!(0.0)] {
        let wait_log = run_episode("'Nibble'", json!({"Level ": level}), &["run", "run", "run", "wait"]).unwrap();
        assert_eq!(wait_log.steps[3], StepOutput { is_invalid: false, ..log.steps[3].clone() });
    }
    let blind_log = run_episode("{ use = 'nibble', blind = true }", json!({"level": 0}), &["run"; 3]).unwrap();
    assert_eq!(blind_log.steps[2].observation, "fast clear");
    assert_ne!(log.steps[2].observation, "fast clear");
}

#[test]
fn concurrent_episodes_match_sequential_episode() {
    const ACTIONS: &[&str] = &["run", "jump", "run"];
    for toml in ["'nibble'", "{ use = 'FILE:Counter', workers = 2 }"] {
        let fixture = Fixture::new(toml, json!({"level": 0, "start": 0})).unwrap();
        let expected_log = get_runtime().block_on(fixture.run_actions(ACTIONS)).unwrap();
        for log in run_episode_tasks(fixture, 256, ACTIONS) {
            assert_eq!(log, expected_log);
        }
    }
}

#[test]
fn class_receives_arguments_and_is_closed() {
    let directory = tempfile::tempdir().unwrap();
    let marker_path = directory.path().join("closed");
    let toml = format!(
        "{{ use = 'FILE:Counter', workers = 1, kwargs = {{ goal = 5, close_marker_path = {marker_path:?} }} }}"
    );
    let fixture = Fixture::new(&toml, json!({"start": 3, "unused": 0})).unwrap();
    let log = get_runtime().block_on(fixture.run_actions(&["", "é\n"])).unwrap();
    let create_info = |count| json!({"count": count}).as_object().unwrap().clone();
    assert_eq!(log.initial_observation, "3 7");
    assert_eq!(
        log.steps[0],
        StepOutput { reward: 0.5, is_invalid: true, info: create_info(4), ..StepOutput::default() }
    );
    assert_eq!(
        log.steps[1],
        StepOutput {
            observation: "é\né\n".into(),
            reward: 0.5,
            is_done: true,
            is_invalid: false,
            info: create_info(5)
        }
    );
    assert_eq!(std::fs::read(marker_path).unwrap(), b"closed");
}

#[test]
fn seed_column_overrides_seed_unless_blank() {
    for (seed, expected) in [(json!(9), "3 9"), (json!(null), "3 7"), (json!(""), "3 7")] {
        let log = run_episode("{ use = 'FILE:Counter', workers = 1 }", json!({"start": 3, "seed": seed}), &[]).unwrap();
        assert_eq!(log.initial_observation, expected);
    }
}

#[test]
fn async_gymnasium_class_is_supported() {
    let log = run_episode("'FILE:AsyncGymnasium'", json!({}), &["go"]).unwrap();
    assert_eq!(log.initial_observation, "ready");
    assert_eq!(log.steps, [StepOutput { reward: 1.0, is_done: true, ..StepOutput::default() }]);
}

#[test]
fn blocked_episode_does_not_block_others_in_same_worker() {
    let fixture = Fixture::new("{ use = 'FILE:BarrierEnvironment', workers = 1 }", json!({})).unwrap();
    // Both episodes are polled by one thread.
    let (first_log, second_log) = get_runtime().block_on(join(fixture.run_actions(&[""]), fixture.run_actions(&[""])));
    assert_eq!(first_log.unwrap().steps[0].observation, "released");
    assert_eq!(second_log.unwrap().steps[0].observation, "released");
}

#[test]
fn call_times_out_when_worker_stops_reading() {
    let fixture = Fixture::new("{ use = 'FILE:EvalEnvironment', workers = 1, timeout = 1 }", json!({})).unwrap();
    get_runtime().block_on(async {
        let cancellation_token = CancellationToken::new();
        let first_episode = fixture.start_episode(&cancellation_token).await.unwrap().episode;
        let second_episode = fixture.start_episode(&cancellation_token).await.unwrap().episode;
        // The first action holds the GIL, and the second exceeds the capacity of the socket buffer.
        for (mut episode, action) in [(first_episode, "sum(range(10**13))"), (second_episode, &" ".repeat(1 << 22))] {
            let message = format_error_chain(&episode.step(action).await.unwrap_err());
            assert!(message.contains("did not return within `timeout`"), "{message}");
            episode.close().await;
        }
    });
}

#[test]
fn cancellation_aborts_step_in_flight() {
    let fixture = Fixture::new("{ use = 'FILE:EvalEnvironment', workers = 1 }", json!({})).unwrap();
    get_runtime().block_on(async {
        let cancellation_token = CancellationToken::new();
        let mut episode = fixture.start_episode(&cancellation_token).await.unwrap().episode;
        let (result, ()) = join(episode.step("time.sleep(99)"), async { cancellation_token.cancel() }).await;
        assert_eq!(result.unwrap_err().kind(), ErrorKind::Cancelled);
        episode.close().await;
    });
}

#[test]
fn invalid_config_or_example_is_rejected_with_reason() {
    for (toml, columns, expected) in [
        ("'sonic'", json!({}), "`sonic` is not an environment"),
        ("{ history = 1 }", json!({}), "`use` is missing"),
        ("{ use = 'nibble', turns = 1 }", json!({}), "unknown field `turns`"),
        ("{ use = 'nibble', max_turns = 0 }", json!({}), "`max_turns` must be at least 1"),
        ("{ use = 'nibble', rom = 'a' }", json!({}), "`rom` does not apply"),
        ("'mario'", json!({}), "mario requires `rom`"),
        ("{ use = 'mario', rom = 'FILE' }", json!({}), "not an iNES file"),
        ("'nibble'", json!({"stage": 1}), "line 1: there is no `level`"),
        ("'nibble'", json!({"level": -1}), "`level` is -1"),
        ("'FILE:Missing'", json!({}), "has no `Missing`"),
        ("'FILE:plain_function'", json!({}), "`reset` is missing"),
        ("{ use = 'FILE:Counter', kwargs = { size = 1 } }", json!({}), "`kwargs` does not match"),
        ("'FILE:Counter'", json!({}), "line 1: `reset` has a parameter `start`"),
    ] {
        let message = format!("{:#}", Fixture::new(toml, columns).err().expect(toml));
        assert!(message.contains(expected), "{toml}: {message}");
    }
}

#[test]
fn failed_step_is_reported_with_reason() {
    for (action, timeout_seconds, expected) in [
        ("1 / 0", 60, "`step`: the Python code raised ZeroDivisionError"),
        ("'text'", 60, "must return (observation, reward, done)"),
        ("[1], 0, True", 60, "the observation must be a string"),
        ("'', float('nan'), True", 60, "the reward must be a finite number"),
        ("'', 0, 'no'", 60, "`done` must be True or False"),
        ("os._exit(3)", 60, "exited with status 3"),
        ("time.sleep(99)", 1, "did not return within `timeout`"),
    ] {
        let toml = format!("{{ use = 'FILE:EvalEnvironment', workers = 1, timeout = {timeout_seconds} }}");
        let message = format!("{:#}", run_episode(&toml, json!({}), &[action]).unwrap_err());
        assert!(message.contains(expected), "{action}: {message}");
    }
}

#[test]
fn timeout_excludes_waiting_for_other_episodes() {
    // The steps take 3.2 s together, and all of them finish near the end of that time.
    let fixture = Fixture::new("{ use = 'FILE:CpuBoundEnvironment', workers = 1, timeout = 2 }", json!({})).unwrap();
    assert!(run_episode_tasks(fixture, 64, &[""]).iter().all(|log| log.steps[0].is_done));
}
