//! The emulator integration, tested with a synthetic ROM and synthetic RAM images.

use common::{RngKey, format_error_chain};
use halfbyte_games::{Action, Buttons, Game, Mario, MarioRam, ScriptedPolicy, TerminationReason, render_replay};

use crate::helpers::{decode_gif_frames, run_episode};

/// Builds a ROM that stores its state at the addresses of Super Mario Bros. Start sets the timer to 409, which then
/// drops to 408. Right moves 8 pixels per frame, the button state is at $0001, and the flagpole is on page 2.
fn build_mock_rom() -> Vec<u8> {
    let emit_store = |value: u8, address: u16| [&[0xA9, value, 0x8D][..], &address.to_le_bytes()].concat();
    // `condition` sets the zero flag to skip `body`.
    let emit_if = |condition: &[u8], body: &[u8]| [condition, &[0xF0, body.len() as u8], body].concat();
    let emit_button_test = |mask: u8| [0xA5, 0x01, 0x29, mask]; // lda $01; and #mask
    let program = [
        // bit $2002; bpl back: wait for the next frame
        vec![0x2C, 0x02, 0x20, 0x10, 0xFB],
        emit_store(1, 0x4016),
        emit_store(0, 0x4016),
        // 8 times: lda $4016; lsr; ror $01
        vec![0xA2, 0x08, 0xAD, 0x16, 0x40, 0x4A, 0x66, 0x01, 0xCA, 0xD0, 0xF7],
        // lda $07F8
        emit_if(&[0xAD, 0xF8, 0x07], &emit_store(8, 0x07FA)),
        emit_if(&emit_button_test(0x08), &[emit_store(4, 0x07F8), emit_store(9, 0x07FA)].concat()),
        // x += 8
        emit_if(&emit_button_test(0x80), &[0x18, 0xA5, 0x86, 0x69, 0x08, 0x85, 0x86, 0x90, 0x02, 0xE6, 0x6D]),
        // lda $6D; and #2
        emit_if(&[0xA5, 0x6D, 0x29, 0x02], &[emit_store(3, 0x001D), emit_store(0x31, 0x0016)].concat()),
        emit_if(&emit_button_test(0x01), &emit_store(40, 0x0057)),
        emit_if(&emit_button_test(0x40), &emit_store(0x0B, 0x000E)),
        // jmp $8000
        vec![0x4C, 0x00, 0x80],
    ];
    let mut rom = [&b"NES\x1A\x02\x01"[..], &[0; 10], &program.concat()].concat();
    rom.resize(40_976, 0);
    rom[16 + 0x7FFD] = 0x80;
    rom
}

fn load_rom(rom: &[u8]) -> halfbyte_games::Result<Mario> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, rom).unwrap();
    Mario::from_rom_file(file.path())
}

#[test]
fn emulator_receives_buttons_and_clones_are_deterministic() {
    let initial_game = load_rom(&build_mock_rom()).unwrap();
    assert_eq!(initial_game.get_status().x, 0);
    assert_eq!(initial_game.get_status().termination_reason, None);
    let mut game = initial_game.clone();
    (0..3).for_each(|_| game.advance_frame(Buttons { a: true, ..Buttons::default() }).unwrap());
    assert!(game.get_observation().is_fast);
    assert!(!initial_game.get_observation().is_fast);
    assert_eq!(game.get_status().x, 0);

    let first_episode = run_episode(initial_game.clone(), |_, _| Action::Walk);
    let second_episode = run_episode(initial_game.clone(), |_, _| Action::Walk);
    assert_eq!(first_episode.session.get_termination_reason(), Some(TerminationReason::Flag));
    assert_eq!(first_episode.session.get_distance_fraction(), 1.0);
    assert!((4..=6).contains(&first_episode.actions.len()));
    assert_eq!(first_episode.session.get_total_reward(), second_episode.session.get_total_reward());

    let backward_episode = run_episode(initial_game.clone(), |_, _| Action::Back);
    assert_eq!(backward_episode.session.get_termination_reason(), Some(TerminationReason::Enemy));
    let gif = render_replay(Box::new(initial_game), &first_episode.actions[..1]).unwrap();
    assert_eq!(decode_gif_frames(&gif)[0].len(), 256 * 240 * 4);
}

#[test]
fn invalid_rom_is_rejected_with_reason() {
    let patch_rom = |offset: usize, bytes: &[u8]| {
        let mut rom = build_mock_rom();
        rom[offset..][..bytes.len()].copy_from_slice(bytes);
        rom
    };
    for (rom, expected) in [
        (vec![], "not an iNES file"),
        (b"PK\x03\x04".to_vec(), "zip archive"),
        (build_mock_rom()[16..].to_vec(), "not an iNES file"),
        (build_mock_rom()[..30_000].to_vec(), "truncated at 30000 of 40976 bytes"),
        (patch_rom(4, &[16, 16, 0x40]), "mapper 4, 256 KB of PRG ROM and 128 KB of CHR ROM"),
        (patch_rom(16, &[0x4C, 0x00, 0x80]), "not Super Mario Bros."),
    ] {
        let message = format_error_chain(&load_rom(&rom).err().unwrap());
        assert!(message.starts_with("the ROM "), "{message}");
        assert!(message.contains(expected), "{message}");
    }
}

/// Builds RAM in which the player runs at x = 488 on flat ground, and applies `(address, value)` patches.
/// The screen starts at x = 400, so the terrain's ring buffer wraps around in front of the player.
fn build_ram_image(patches: &[(usize, u8)]) -> [u8; 2048] {
    let mut ram = [0; 2048];
    let ground = (0..32).flat_map(|column| [11, 12].map(|row| (get_tile_address(column, row), 0x54)));
    let player = [(0x6D, 1), (0x86, 232), (0x57, 40), (0x3B8, 176), (0xB5, 1), (0x0E, 8)];
    let screen = [(0x71A, 1), (0x71C, 144), (0x7F8, 3), (0x7F9, 9), (0x7FA, 7)];
    ground.chain(player).chain(screen).chain(patches.iter().copied()).for_each(|(address, value)| ram[address] = value);
    ram
}

fn get_tile_address(column: usize, row: usize) -> usize {
    0x500 + 208 * (column / 16 % 2) + 16 * row + column % 16
}

#[test]
fn ram_decodes_to_shared_observation_format() {
    let set_tile = |column, row, code| (get_tile_address(column, row), code);
    let create_pit = |column| [set_tile(column, 11, 0), set_tile(column, 12, 0)];
    let create_enemy = |enemy_type| [(0x10, 1), (0x17, enemy_type), (0x6F, 2), (0x88, 50)];
    let pipe = [set_tile(36, 10, 0x14), set_tile(36, 9, 0x12), set_tile(37, 10, 0x15), set_tile(37, 9, 0x13)];
    for (patches, expected) in [
        (vec![], "fast clear"),
        (vec![(0x57, 0xD8)], "slow clear"),
        ([create_pit(33), create_pit(34)].concat(), "fast pit1x2"),
        ([&pipe[..], &create_enemy(0x06)].concat(), "fast enemy3 wall4x2"),
        (create_enemy(0x25).to_vec(), "fast clear"),
        ([&create_enemy(0x06)[..], &[(0x10, 0)]].concat(), "fast clear"),
        (vec![set_tile(33, 10, 0xC2), set_tile(34, 7, 0xC0)], "fast clear"),
        ([&create_pit(35)[..], &[(0x71C, 48)]].concat(), "fast clear"),
        (vec![(0x6D, 12), (0x86, 40), (0x71A, 11), (0x71C, 200)], "fast flag3"),
    ] {
        assert_eq!(MarioRam(&build_ram_image(&patches)).get_observation().to_string(), expected, "{patches:x?}");
    }
}

#[test]
fn ram_decodes_to_termination_reason() {
    assert_eq!(MarioRam(&build_ram_image(&[])).get_status().x, 488);
    assert_eq!(MarioRam(&build_ram_image(&[])).get_level_timer(), 397);
    for (patches, expected) in [
        (&[][..], None),
        (&[(0x1D, 3)], None),
        (&[(0x1D, 3), (0x18, 0x31)], Some(TerminationReason::Flag)),
        (&[(0xB5, 2)], Some(TerminationReason::Pit)),
        (&[(0x0E, 0x0B)], Some(TerminationReason::Enemy)),
        (&[(0x0E, 0x0B), (0x7F8, 0), (0x7F9, 0), (0x7FA, 0)], Some(TerminationReason::Timeout)),
    ] {
        assert_eq!(MarioRam(&build_ram_image(patches)).get_status().termination_reason, expected, "{patches:x?}");
    }
}

#[test]
#[ignore = "requires HALFBYTE_MARIO_ROM, the path of your own copy of the game"]
fn expert_policy_passes_first_enemy_of_real_rom() {
    let initial_game = Mario::from_rom_file(std::env::var_os("HALFBYTE_MARIO_ROM").unwrap().as_ref()).unwrap();
    assert_eq!(initial_game.get_observation().to_string(), "slow clear");
    assert_eq!(initial_game.get_status().termination_reason, None);
    let constant_session = run_episode(initial_game.clone(), |_, _| Action::Run).session;
    assert_eq!(constant_session.get_termination_reason(), Some(TerminationReason::Enemy));
    let expert_session =
        run_episode(initial_game, |observation, _| ScriptedPolicy::EXPERT.select_action(observation, RngKey::new(0)))
            .session;
    assert!(expert_session.get_distance_fraction() > constant_session.get_distance_fraction() + 0.02);
}
