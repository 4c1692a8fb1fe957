//! Demultiplexes the replies of one Python worker by episode.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};

use common::get_runtime;
use serde::Deserialize;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

/// A shared handle to the routing table of one worker.
#[derive(Clone)]
pub struct ReplyRouter {
    state: Arc<Mutex<RouterState>>,
}

enum RouterState {
    Running {
        senders_by_episode: HashMap<usize, UnboundedSender<String>>,
    },
    /// The worker has exited. `last_line` is its termination message, if it sent one.
    Terminated {
        last_line: Option<String>,
    },
}

#[derive(Deserialize)]
struct ReplyHeader {
    episode_id: usize,
}

impl ReplyRouter {
    /// Spawns a task that forwards each line of `replies` to its episode, until the worker terminates.
    pub fn new(replies: UnboundedReceiver<String>) -> Self {
        let state = RouterState::Running { senders_by_episode: HashMap::new() };
        let router = Self { state: Arc::new(Mutex::new(state)) };
        get_runtime().spawn(router.clone().route_replies(replies));
        router
    }

    /// Returns the channel of the replies to `episode_id`. After the worker's termination message, it disconnects.
    pub fn register_episode(&self, episode_id: usize) -> UnboundedReceiver<String> {
        let (sender, receiver) = unbounded_channel();
        match &mut *self.lock_state() {
            RouterState::Running { senders_by_episode } => _ = senders_by_episode.insert(episode_id, sender),
            RouterState::Terminated { last_line: Some(line) } => _ = sender.send(line.clone()),
            RouterState::Terminated { last_line: None } => {}
        }
        receiver
    }

    pub fn unregister_episode(&self, episode_id: usize) {
        if let RouterState::Running { senders_by_episode } = &mut *self.lock_state() {
            senders_by_episode.remove(&episode_id);
        }
    }

    async fn route_replies(self, mut replies: UnboundedReceiver<String>) {
        let last_line = loop {
            let Some(line) = replies.recv().await else { break None };
            let Ok(ReplyHeader { episode_id }) = serde_json::from_str(&line) else { break Some(line) };
            if let RouterState::Running { senders_by_episode } = &*self.lock_state()
                && let Some(sender) = senders_by_episode.get(&episode_id)
            {
                _ = sender.send(line);
            }
        };
        let mut state = self.lock_state();
        if let RouterState::Running { senders_by_episode } = &*state
            && let Some(line) = &last_line
        {
            senders_by_episode.values().for_each(|sender| _ = sender.send(line.clone()));
        }
        *state = RouterState::Terminated { last_line };
    }

    fn lock_state(&self) -> MutexGuard<'_, RouterState> {
        self.state.lock().expect("the mutex is not poisoned")
    }
}
