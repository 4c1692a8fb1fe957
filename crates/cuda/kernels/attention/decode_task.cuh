// The unit of work of decode attention, which `decode_plan.cu` writes and `decode.cu` executes.
#pragma once

constexpr int MAX_TASK_STEPS = 32;
// In `DecodeTask::masks`, the member index of a tile that all members of the task attend to.
constexpr int ALL_MEMBERS = 255;

// One KV split of `member_count` consecutive rows of the batch. A step processes one key tile: first the tiles that
// all members share, which are therefore read only once, and then the remaining tiles of each member in turn.
struct DecodeTask {
  int first_row;
  int member_count;
  int split;
  int step_count;
  // For each step, the page table index of the first key of its tile.
  int table_indices[MAX_TASK_STEPS];
  // For each step, the index within the tile of its last key, plus 256 times the member that attends to the tile.
  int masks[MAX_TASK_STEPS];
};
static_assert(sizeof(DecodeTask) == DECODE_TASK_BYTES, "the host allocates tasks of this size");
