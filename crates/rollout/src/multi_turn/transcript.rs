//! The tokens of an episode. Sampled ids are never re-tokenized; only the text between them is rendered and encoded.

use std::sync::Arc;

use engine::{Completion, Datum};

use super::renderer::EpisodeRenderer;
use crate::error::Result;

/// An observation that has no completion yet.
pub(super) struct PendingTurn {
    observation: String,
    /// The tokens between the previous completion and this turn's. It is empty if the context starts with this turn.
    observation_tokens: Vec<u32>,
    /// All tokens that the model reads in this turn.
    pub context: Arc<[u32]>,
}

/// An observation and its completion.
pub(super) struct Turn {
    observation: String,
    observation_tokens: Vec<u32>,
    pub completion: Completion,
}

/// The turns of an episode so far.
pub(super) struct Transcript<'a> {
    renderer: EpisodeRenderer<'a>,
    /// The maximum number of earlier turns in a context.
    max_history_turns: usize,
    pub turns: Vec<Turn>,
    /// The training data, whose targets are the completions. A context that does not extend the last datum starts a
    /// new one.
    pub data: Vec<Datum>,
}

impl<'a> Transcript<'a> {
    pub fn new(renderer: EpisodeRenderer<'a>, max_history_turns: Option<usize>) -> Self {
        let max_history_turns = max_history_turns.unwrap_or(usize::MAX);
        Self { renderer, max_history_turns, turns: Vec::new(), data: Vec::new() }
    }

    /// Builds the context of the next turn, which ends with `observation`.
    pub fn prepare_turn(&self, observation: String) -> Result<PendingTurn> {
        let history = &self.turns[self.turns.len().saturating_sub(self.max_history_turns)..];
        let [oldest_turn, later_turns @ ..] = history else {
            let context = self.renderer.encode_first_context(&observation)?.into();
            return Ok(PendingTurn { observation, observation_tokens: Vec::new(), context });
        };
        let previous_turn = later_turns.last().unwrap_or(oldest_turn);
        let observation_tokens = self.renderer.encode_observation(&previous_turn.completion.tokens, &observation)?;
        let mut context = match &self.data[..] {
            [datum] if history.len() == self.turns.len() => datum.tokens.clone(),
            _ => {
                let mut tokens = self.renderer.encode_first_context(&oldest_turn.observation)?;
                tokens.extend(&oldest_turn.completion.tokens);
                for turn in later_turns {
                    tokens.extend(turn.observation_tokens.iter().chain(&turn.completion.tokens));
                }
                tokens
            }
        };
        context.extend(&observation_tokens);
        Ok(PendingTurn { observation, observation_tokens, context: context.into() })
    }

    /// Adds a finished turn. If its context extends the last datum, the two are merged.
    pub fn record_turn(&mut self, turn: PendingTurn, completion: Completion) {
        let PendingTurn { observation, observation_tokens, context } = turn;
        let mut datum = Datum::new([&context[..], &completion.tokens].concat(), context.len());
        if let Some(prefix) = self.data.pop_if(|last| context.starts_with(&last.tokens)) {
            datum.targets.splice(..0, prefix.targets);
        }
        self.data.push(datum);
        self.turns.push(Turn { observation, observation_tokens, completion });
    }
}

#[cfg(test)]
mod tests {
    use checkpoint::ModelRepository;
    use engine::FinishReason;
    use tokenizer::{Chat, ChatTokenizer, create_message};

    use super::*;

    /// Returns the text of the data of a three-turn episode, with the targets in brackets. `message_template` renders
    /// the message `m`.
    fn render_episode(message_template: &str, max_history_turns: Option<usize>, actions: [&str; 3]) -> Vec<String> {
        let model = testkit::create_model("llama");
        let template =
            format!("{{% for m in messages %}}<{{{{ m.role }}}}> {message_template} {{% endfor %}}<assistant>");
        std::fs::write(model.path().join("chat_template.jinja"), template).unwrap();
        let repository = ModelRepository::open(model.path().to_str().unwrap()).unwrap();
        let tokenizer = ChatTokenizer::open(&repository, None).unwrap().unwrap();
        let chat = Chat { messages: vec![create_message("user", "w5")], ..Chat::default() };
        let renderer = EpisodeRenderer { tokenizer: &tokenizer, chat: &chat, stop_token_ids: &[0, 3] };
        let mut transcript = Transcript::new(renderer, max_history_turns);
        for (observation, action) in ["w10", "w11", "w12"].into_iter().zip(actions) {
            let turn = transcript.prepare_turn(observation.into()).unwrap();
            assert!(turn.context.starts_with(&renderer.encode_shared_prefix().unwrap()));
            let tokens = tokenizer.encode_text(action, false).unwrap();
            transcript.record_turn(turn, Completion { tokens, logprobs: vec![], finish_reason: FinishReason::Stop });
        }
        transcript.data.iter().map(|datum| format_datum(&tokenizer, datum)).collect()
    }

    fn format_datum(tokenizer: &ChatTokenizer, datum: &Datum) -> String {
        let is_target = |position: &usize| datum.targets.contains(position);
        let positions: Vec<usize> = (0..datum.tokens.len()).collect();
        let format_run = |run: &[usize]| {
            let text = tokenizer.decode_tokens(&datum.tokens[run[0]..][..run.len()], false).unwrap();
            if is_target(&run[0]) { format!("⟦{text}⟧") } else { text }
        };
        positions.chunk_by(|left, right| is_target(left) == is_target(right)).map(format_run).collect()
    }

    #[test]
    fn turn_is_terminated_once_whether_or_not_its_stop_token_was_sampled() {
        assert_eq!(
            render_episode("{{ m.content }} <stop> w90", None, ["<system> w20 <stop>", "w21", "w22"]),
            ["<user> w5 w10 <stop> w90 <assistant>⟦<system> w20 <stop>⟧w90 <user> w11 <stop> w90 <assistant>⟦w21⟧\
              <stop> w90 <user> w12 <stop> w90 <assistant>⟦w22⟧"]
        );
        // Like GLM's, this template ends an assistant message with the tag of the next role.
        assert_eq!(
            render_episode("{{ m.content }}", None, ["w20 <user>", "w21 <stop>", "w22"]),
            ["<user> w5 w10 <assistant>⟦w20 <user>⟧w11 <assistant>⟦w21 <stop>⟧<user> w12 <assistant>⟦w22⟧"]
        );
    }

    #[test]
    fn history_window_keeps_the_example_messages_and_trains_each_completion_once() {
        let render_with_history =
            |turn_count| render_episode("{{ m.content }}", Some(turn_count), ["w20", "w21", "w22"]);
        assert_eq!(render_with_history(0), [0, 1, 2].map(|turn| format!("<user> w5 w1{turn} <assistant>⟦w2{turn}⟧")));
        assert_eq!(
            render_with_history(1),
            [
                "<user> w5 w10 <assistant>⟦w20⟧<user> w11 <assistant>⟦w21⟧",
                "<user> w5 w11 <assistant> w21 <user> w12 <assistant>⟦w22⟧"
            ]
        );
    }
}
