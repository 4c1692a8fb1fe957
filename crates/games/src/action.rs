//! The action space, and the controller input of each action.

/// The number of frames for which [`Action::Hop`] holds A.
const HOP_FRAME_COUNT: u32 = 4;
/// The number of frames for which [`Action::Jump`] holds A.
const JUMP_FRAME_COUNT: u32 = 30;

/// The controller buttons that are pressed during one frame.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Buttons {
    /// Left on the directional pad.
    pub left: bool,
    /// Right on the directional pad.
    pub right: bool,
    /// The jump button. A longer press jumps higher, and the button must be released between jumps.
    pub a: bool,
    /// The run button.
    pub b: bool,
}

/// The controller input of one turn. Each name is a single token in most vocabularies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Holds Right and B.
    Run,
    /// Holds Right and B, with a long press of A.
    Jump,
    /// Holds Right and B, with a short press of A.
    Hop,
    /// Holds Right.
    Walk,
    /// Presses no button.
    Wait,
    /// Holds Left.
    Back,
}

impl Action {
    /// The whole action space.
    pub const ALL: [Self; 6] = [Self::Run, Self::Jump, Self::Hop, Self::Walk, Self::Wait, Self::Back];

    /// Returns the word with which a model selects this action.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Run => "run",
            Self::Jump => "jump",
            Self::Hop => "hop",
            Self::Walk => "walk",
            Self::Wait => "wait",
            Self::Back => "back",
        }
    }

    /// Parses the last word of `completion` as an action name, case-insensitively.
    pub fn parse_completion(completion: &str) -> Option<Self> {
        let last_word =
            completion.split(|character: char| !character.is_alphanumeric()).rfind(|word| !word.is_empty())?;
        Self::ALL.into_iter().find(|action| action.as_str().eq_ignore_ascii_case(last_word))
    }

    /// Returns the input at `frame_index` of the turn. A is released in frame 0, so that jumps can be consecutive.
    pub(crate) fn get_buttons(self, frame_index: u32) -> Buttons {
        let running = Buttons { right: true, b: true, ..Buttons::default() };
        match self {
            Self::Run => running,
            Self::Jump => Buttons { a: (1..=JUMP_FRAME_COUNT).contains(&frame_index), ..running },
            Self::Hop => Buttons { a: (1..=HOP_FRAME_COUNT).contains(&frame_index), ..running },
            Self::Walk => Buttons { b: false, ..running },
            Self::Wait => Buttons::default(),
            Self::Back => Buttons { left: true, ..Buttons::default() },
        }
    }
}
