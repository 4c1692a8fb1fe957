//! RL on multi-turn episodes.

use crate::assertions::{assert_contains, assert_trained_without_mismatch, get_number};
use crate::environment_fixtures::create_episode_project;
use crate::project::{ADAPTER_WEIGHTS, capture_failure_log, parse_jsonl, run_successfully, test_on_both_devices};

test_on_both_devices!(episodes_have_no_mismatch_and_are_schedule_invariant);

fn episodes_have_no_mismatch_and_are_schedule_invariant(device: &'static str) {
    let project = create_episode_project(device);
    for (name, settings) in
        [("all", "rl.kl_coef=0.1"), ("two", "rl.env.history=2 rl.kl_coef=0.1"), ("none", "rl.env.history=0")]
    {
        let create_command = |run_directory: &str, overrides: &str| {
            project.create_command(&format!("train run.toml {settings} out={run_directory} {overrides}"))
        };
        run_successfully(&mut create_command(name, "steps=3"));
        let metrics = project.read_metrics(name);
        assert_trained_without_mismatch(&metrics[1..]);
        assert!(get_number(&metrics[1], "rollout/turns") > 2.0);
        // Before the first update the reference equals the policy, so its scores must align with the sampled tokens.
        if name != "none" {
            assert_eq!(metrics[1]["train/kl_loss"], 0.0);
        }

        let rescheduled = format!("{name}-rescheduled");
        run_successfully(&mut create_command(&rescheduled, "steps=1 rl.env.concurrency=1"));
        run_successfully(create_command(&rescheduled, "rl.env.workers=2").env("DELAY", "0.02"));
        for file in [ADAPTER_WEIGHTS, "rollouts/000003.jsonl"] {
            project.assert_same_file([name, &rescheduled], file);
        }
    }
}

#[test]
fn turns_are_stored_and_limits_end_an_episode() {
    let project = create_episode_project("cpu");
    for (limit, value) in [("max_turns", 2), ("max_context", 24)] {
        project.run_command(&format!("train run.toml steps=1 out={limit} rl.env.{limit}={value}"));
        let episodes = parse_jsonl(&project.read_text(&format!("{limit}/rollouts/000001.jsonl")));
        assert!(episodes.iter().any(|episode| episode["notes"]["ended_by"] == limit));
        let episode_turns = Vec::from_iter(episodes.iter().map(|episode| episode["turns"].as_array().unwrap()));
        for (episode, turns) in episodes.iter().zip(&episode_turns) {
            assert_eq!(episode["reward"], turns.iter().map(|turn| get_number(turn, "reward")).sum::<f64>());
        }
        let first_observations = Vec::from_iter(episode_turns.iter().map(|turns| &turns[0]["observation"]));
        for group in first_observations.chunks(4) {
            assert!(group.iter().all(|observation| *observation == group[0]), "{group:?}");
        }
        assert_ne!(first_observations[0], first_observations[4]);
        let all_turns = Vec::from_iter(episode_turns.into_iter().flatten());
        let invalid_count = all_turns.iter().filter(|turn| turn["invalid"] == true).count();
        let invalid_ratio = invalid_count as f64 / all_turns.len() as f64;
        assert_eq!(project.read_metrics(limit)[1]["rollout/invalid_ratio"], invalid_ratio);
    }
}

#[test]
fn config_and_environment_errors_name_their_cause() {
    let project = create_episode_project("cpu");
    for (overrides, expected) in [
        ("rl.reward=number", "there can be no rl.reward"),
        ("rl.overlong_buffer=2", "does not apply to episodes"),
        ("rl.env.max_context=4", "leaves no token to sample within rl.env.max_context (4)"),
        ("rl.env=nibble", "line 1: there is no `level`"),
        ("rl.env=mario rl.env.rom=run.toml", "not an iNES file"),
    ] {
        project.assert_rejected(&format!("train run.toml {overrides}"), expected);
    }

    project.run_command("train run.toml steps=1");
    project.assert_rejected("train run.toml rl.env.history=1", "rl.env.history is 1, but was not set");
    let log = capture_failure_log(project.create_command("train run.toml data.eval=[]").env("FAIL", "1"));
    for expected in [
        "error: step 2: ",
        "data.jsonl, line ",
        ", episode ",
        ": turn ",
        "`step`: the Python code raised ValueError at ",
        "broken",
    ] {
        assert_contains(&log, expected);
    }
}

#[test]
fn scripted_player_writes_sft_data_and_evaluation_writes_a_replay() {
    let project = create_episode_project("cpu");
    let play_game = |options: &str| project.run_json_command(&format!("play --slips 0 --overlooks 0 {options}"));
    let full_chat = play_game("--replay game.gif").remove(0)["messages"].as_array().unwrap().clone();
    assert!(project.read_bytes("game.gif").starts_with(b"GIF89a"));
    for history in [0, 2] {
        let examples = play_game(&format!("--history {history}"));
        let messages = examples.iter().flat_map(|example| example["messages"].as_array().unwrap());
        let trained_messages = messages.filter(|message| message["role"] == "assistant" && message["weight"] != 0);
        assert!(trained_messages.eq(full_chat.iter().skip(1).step_by(2)));
        project.write_jsonl("games.jsonl", examples);
    }
    project.write_file("sft.toml", "model = 'model'\nout = 'sft'\nsteps = 1\n[data]\ntrain = 'games.jsonl'\n[sft]");
    project.run_command("train sft.toml");

    project.write_file("data.jsonl", "{\"level\": 3}");
    project.run_command("train run.toml adapter=sft/adapter lora.rank=16 steps=1 rl.env=nibble rl.env.max_turns=3");
    // The vocabulary of the tiny model contains no valid action.
    assert_eq!(project.read_metrics("out")[1]["eval/invalid_ratio"], 1.0);
    assert!(project.read_bytes("out/rollouts/eval-000001.gif").starts_with(b"GIF89a"));
    let page = project.read_text(project.run_command("report out").trim());
    assert_eq!(page.matches("src=\"data:image/gif;base64,R0lGODlh").count(), 2);
    assert_contains(&page, "slow clear → ");
    assert_contains(&page, " (invalid)");
}
