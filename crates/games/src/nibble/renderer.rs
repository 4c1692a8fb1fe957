//! Renders the game state to pixels.

use super::level::GROUND_ROW;
use super::physics::{BODY_SIZE, SUBPIXELS_PER_PIXEL, TIME_LIMIT_FRAMES, World};
use crate::game::{Frame, TerminationReason};
use crate::units::{ROW_COUNT, TILE_SIZE};

const SCREEN_WIDTH: i32 = 320;
const SCREEN_HEIGHT: i32 = 160;
/// The level coordinate of the top edge of the screen.
const CAMERA_Y: i32 = ROW_COUNT * TILE_SIZE - SCREEN_HEIGHT;
/// The distance from the left edge of the screen to the player.
const PLAYER_SCREEN_X: i32 = 96;
const GROUND_Y: i32 = GROUND_ROW * TILE_SIZE;

type Color = [u8; 3];
const BACKGROUND: Color = [0x14, 0x1b, 0x2d];
const SKYLINE: Color = [0x1e, 0x29, 0x44];
const BOARD: Color = [0x12, 0x5c, 0x45];
const TRACE: Color = [0x3f, 0xb9, 0x84];
const CHIP: Color = [0x4a, 0x52, 0x66];
const SILVER: Color = [0xc9, 0xd1, 0xdc];
const AMBER: Color = [0xff, 0xc1, 0x3b];
const MAGENTA: Color = [0xf0, 0x4e, 0x98];

/// In a sprite, `#` is the primary color, `o` is silver, `x` is dark and `.` is transparent.
const PLAYER_SPRITE: [&str; 10] = [
    ".##########.",
    "############",
    "####ox##ox##",
    "####ox##ox##",
    "############",
    "############",
    "#xx#oo#xx#oo",
    "#xx#oo#xx#oo",
    "############",
    ".##########.",
];
const ENEMY_SPRITE: [&str; 10] = [
    "#..#........",
    ".#.#........",
    "..##.#####..",
    ".##########.",
    "#ox###xx####",
    "#ox#######x#",
    "######x#####",
    "#########xx#",
    ".##########.",
    "..########..",
];
const LEG_SPRITES: [[&str; 2]; 2] = [["..oo....oo..", ".oo......oo."], ["...oo..oo...", "...oo..oo..."]];
const FLAG_SPRITE: [&str; 7] =
    ["####........", "########....", "###########.", "############", "###########.", "########....", "####........"];

/// A frame buffer whose drawing methods take level coordinates in pixels.
struct Canvas {
    rgba: Vec<u8>,
    /// The level coordinate of the left edge of the screen.
    camera_x: i32,
}

impl Canvas {
    fn fill_rectangle(&mut self, x: i32, y: i32, width: i32, height: i32, [red, green, blue]: Color) {
        let screen_x = x - self.camera_x;
        let screen_y = y - CAMERA_Y;
        for row in screen_y.max(0)..(screen_y + height).min(SCREEN_HEIGHT) {
            for column in screen_x.max(0)..(screen_x + width).min(SCREEN_WIDTH) {
                let offset = 4 * (row * SCREEN_WIDTH + column) as usize;
                self.rgba[offset..][..4].copy_from_slice(&[red, green, blue, 0xff]);
            }
        }
    }

    fn draw_sprite(&mut self, x: i32, y: i32, sprite: &[&str], primary_color: Color) {
        for (row, y) in sprite.iter().zip(y..) {
            for (symbol, x) in row.chars().zip(x..).filter(|(symbol, _)| *symbol != '.') {
                let color = match symbol {
                    'o' => SILVER,
                    'x' => BACKGROUND,
                    _ => primary_color,
                };
                self.fill_rectangle(x, y, 1, 1, color);
            }
        }
    }

    /// Draws the player or an enemy. `x` selects the frame of the leg animation.
    fn draw_character(&mut self, x: i32, bottom_y: i32, sprite: &[&str], primary_color: Color) {
        self.draw_sprite(x, bottom_y - BODY_SIZE / SUBPIXELS_PER_PIXEL, sprite, primary_color);
        self.draw_sprite(x, bottom_y - 2, &LEG_SPRITES[(x / 8 % 2) as usize], primary_color);
    }

    /// Draws a parallax layer of towers, which scrolls at half the speed of the camera.
    fn draw_skyline(&mut self) {
        const TOWER_SPACING: i32 = 40;
        let first_index = self.camera_x / 2 / TOWER_SPACING;
        for tower_index in first_index..=first_index + SCREEN_WIDTH / TOWER_SPACING {
            let x = tower_index * TOWER_SPACING + self.camera_x / 2;
            let height = 24 + tower_index * 37 % 56;
            self.fill_rectangle(x, GROUND_Y - height, TOWER_SPACING - 12, height, SKYLINE);
        }
    }

    fn draw_terrain_column(&mut self, column: i32, surface_row: i32) {
        let x = column * TILE_SIZE;
        if surface_row < ROW_COUNT {
            self.fill_rectangle(x, GROUND_Y, TILE_SIZE, 2 * TILE_SIZE, BOARD);
            self.fill_rectangle(x, GROUND_Y, TILE_SIZE, 2, TRACE);
            self.fill_rectangle(x, GROUND_Y + 12 + column % 3 * 4, TILE_SIZE - 4, 1, TRACE);
            self.fill_rectangle(x + TILE_SIZE - 5, GROUND_Y + 11 + column % 3 * 4, 3, 3, AMBER);
        }
        for row in surface_row..GROUND_ROW {
            self.fill_rectangle(x, row * TILE_SIZE, TILE_SIZE, TILE_SIZE, CHIP);
            self.fill_rectangle(x + 2, row * TILE_SIZE + 3, TILE_SIZE - 4, 2, SILVER);
            self.fill_rectangle(x + 2, row * TILE_SIZE + 11, TILE_SIZE - 4, 2, SILVER);
        }
    }

    fn draw_progress_bar(&mut self, screen_y: i32, value: i32, max_value: i32, color: Color) {
        const BAR_WIDTH: i32 = SCREEN_WIDTH - 16;
        self.fill_rectangle(self.camera_x + 8, CAMERA_Y + screen_y, BAR_WIDTH, 2, SKYLINE);
        self.fill_rectangle(self.camera_x + 8, CAMERA_Y + screen_y, BAR_WIDTH * value / max_value, 2, color);
    }
}

pub fn render_world(world: &World) -> Frame {
    let player_x = world.player_x / SUBPIXELS_PER_PIXEL;
    let flag_x = world.level.flag_x;
    let camera_x = (player_x - PLAYER_SCREEN_X).max(0);
    let mut canvas = Canvas { rgba: vec![0; (4 * SCREEN_WIDTH * SCREEN_HEIGHT) as usize], camera_x };
    canvas.fill_rectangle(camera_x, CAMERA_Y, SCREEN_WIDTH, SCREEN_HEIGHT, BACKGROUND);
    canvas.draw_skyline();
    for column in camera_x / TILE_SIZE..=(camera_x + SCREEN_WIDTH) / TILE_SIZE {
        canvas.draw_terrain_column(column, world.level.get_surface_row(column).max(0));
    }

    let has_reached_flag = world.termination_reason == Some(TerminationReason::Flag);
    let flag_y = GROUND_Y - 5 * TILE_SIZE;
    canvas.fill_rectangle(flag_x, flag_y, 2, 5 * TILE_SIZE, SILVER);
    canvas.draw_sprite(flag_x + 2, flag_y, &FLAG_SPRITE, if has_reached_flag { AMBER } else { TRACE });
    for enemy in &world.enemies {
        canvas.draw_character(enemy.get_x() / SUBPIXELS_PER_PIXEL, GROUND_Y, &ENEMY_SPRITE, MAGENTA);
    }
    let player_color = if world.termination_reason.is_none() || has_reached_flag { AMBER } else { CHIP };
    canvas.draw_character(player_x, world.player_bottom_y / SUBPIXELS_PER_PIXEL, &PLAYER_SPRITE, player_color);

    let remaining_frames = TIME_LIMIT_FRAMES.saturating_sub(world.frame_count) as i32;
    canvas.draw_progress_bar(6, player_x + BODY_SIZE / SUBPIXELS_PER_PIXEL, flag_x, AMBER);
    canvas.draw_progress_bar(11, remaining_frames, TIME_LIMIT_FRAMES as i32, TRACE);
    Frame { width: SCREEN_WIDTH as u16, height: SCREEN_HEIGHT as u16, rgba: canvas.rgba }
}
