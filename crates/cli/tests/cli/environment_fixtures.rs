//! A project that trains on a multi-turn Python environment.

use serde_json::json;

use crate::project::{Project, RUN_FILE};

/// Episodes differ in their number of turns. With `DELAY` set, turns also differ in duration; with `FAIL`, one raises.
const ECHO_ENVIRONMENT: &str = r#"
import os, random, time

class Echo:
    def reset(self, seed, goal):
        self.remaining = int(goal)
        self.word = f"w{10 + seed % 50}"
        return self.word

    def step(self, action):
        time.sleep(random.random() * float(os.environ.get("DELAY", 0)))
        if "FAIL" in os.environ and self.remaining == 2:
            raise ValueError("broken")
        self.remaining -= 1 + len(action) % 2
        info = {"remaining": self.remaining, "invalid": "w1" in action}
        return f"{self.word} w{60 + len(action)}", len(action) / 10, self.remaining <= 0, info
"#;

pub fn create_episode_project(device: &'static str) -> Project {
    let project = Project::new(device);
    project.write_file("echo.py", ECHO_ENVIRONMENT);
    project.write_jsonl("data.jsonl", [json!({"goal": 3}), json!({"goal": 6, "prompt": "w7 w8"})]);
    let rl_keys = "prompts = 2\nsamples = 4\nenv = { use = 'echo.py:Echo', workers = 1 }";
    project.write_file("run.toml", &RUN_FILE.replace("prompts = 4", rl_keys));
    project
}
