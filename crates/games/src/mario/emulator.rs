//! Loads the ROM into an NES emulator and forwards controller input to it.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use common::BoxError;
use tetanes_core::input::JoypadBtn;
use tetanes_core::prelude::{Config, ControlDeck, HeadlessMode, NesRegion, Player, RamState};
use tetanes_core::video::VideoFilter;

use super::ram::MarioRam;
use crate::action::Buttons;
use crate::error::{Error, Result, RomError};
use crate::game::{Frame, Game, GameStatus};
use crate::observation::Observation;
use crate::units::FRAMES_PER_SECOND;

const HEADER_BYTES: usize = 16;
/// The size of the header, 32 KB of PRG ROM and 8 KB of CHR ROM.
const ROM_BYTES: usize = HEADER_BYTES + 32 * 1024 + 8 * 1024;
/// The address of the countdown of the screens that precede a level. Clearing it skips them.
const INTRO_TIMER_ADDRESS: usize = 0x07A0;
const START_TIMEOUT_SECONDS: u32 = 20;

/// An emulated console that runs the game. A clone continues from the same state.
#[derive(Clone)]
pub struct Mario {
    console: ControlDeck,
}

impl Mario {
    /// Validates the ROM at `path`, and emulates it until the level starts.
    pub fn from_rom_file(path: &Path) -> Result<Self> {
        let console = read_rom(path).and_then(|rom| boot_console(&rom));
        Ok(Self { console: console.map_err(|source| Error::Rom { path: path.to_owned(), source })? })
    }
}

fn read_rom(path: &Path) -> Result<Vec<u8>, RomError> {
    let mut rom = Vec::new();
    File::open(path)?.take(ROM_BYTES as u64 + 1).read_to_end(&mut rom)?;
    validate_rom(&rom)?;
    Ok(rom)
}

fn validate_rom(rom: &[u8]) -> Result<(), RomError> {
    if rom.starts_with(b"PK") {
        return Err(RomError::ZipArchive);
    }
    if rom.len() < HEADER_BYTES || !rom.starts_with(b"NES\x1A") {
        return Err(RomError::MissingSignature);
    }
    let mapper = rom[7] & 0xF0 | rom[6] >> 4;
    let program_kilobytes = 16 * u32::from(rom[4]);
    let graphics_kilobytes = 8 * u32::from(rom[5]);
    if mapper != 0 || program_kilobytes != 32 || graphics_kilobytes != 8 {
        return Err(RomError::UnexpectedHeader { mapper, program_kilobytes, graphics_kilobytes });
    }
    if rom.len() < ROM_BYTES {
        return Err(RomError::Truncated { actual_bytes: rom.len(), expected_bytes: ROM_BYTES });
    }
    Ok(())
}

/// Presses Start repeatedly until the level timer counts down.
fn boot_console(mut rom: &[u8]) -> Result<ControlDeck, RomError> {
    // By default, the emulator randomizes RAM and writes save files to the user's data directory.
    let config = Config::default()
        .with_ram_state(RamState::AllZeros)
        .with_sram_dir(None)
        .with_region(NesRegion::Ntsc)
        .with_filter(VideoFilter::Pixellate)
        .with_headless_mode(HeadlessMode::NO_AUDIO);
    let mut console = ControlDeck::with_config(config);
    let to_rom_error = |error| RomError::Emulator { source: BoxError::from(error) };
    console.load_rom("game", &mut rom).map_err(to_rom_error)?;
    let mut previous_timer = 0;
    for frame_index in 0..START_TIMEOUT_SECONDS * FRAMES_PER_SECOND {
        console.joypad_mut(Player::One).set_button(JoypadBtn::Start, frame_index % 2 == 0);
        _ = console.clock_frame().map_err(to_rom_error)?;
        console.wram_mut()[INTRO_TIMER_ADDRESS] = 0;
        let timer = MarioRam(console.wram()).get_level_timer();
        if (1..previous_timer).contains(&timer) {
            console.joypad_mut(Player::One).set_button(JoypadBtn::Start, false);
            return Ok(console);
        }
        previous_timer = timer;
    }
    Err(RomError::StartTimeout { timeout_seconds: START_TIMEOUT_SECONDS })
}

impl Game for Mario {
    fn advance_frame(&mut self, buttons: Buttons) -> Result<()> {
        let joypad = self.console.joypad_mut(Player::One);
        joypad.set_button(JoypadBtn::Left, buttons.left);
        joypad.set_button(JoypadBtn::Right, buttons.right);
        joypad.set_button(JoypadBtn::A, buttons.a);
        joypad.set_button(JoypadBtn::B, buttons.b);
        self.console.clock_frame().map(drop).map_err(|error| Error::Emulator { source: error.into() })
    }

    fn get_status(&self) -> GameStatus {
        MarioRam(self.console.wram()).get_status()
    }

    fn get_observation(&self) -> Observation {
        MarioRam(self.console.wram()).get_observation()
    }

    fn render_frame(&mut self) -> Frame {
        Frame { width: 256, height: 240, rgba: self.console.frame_buffer().to_vec() }
    }
}
