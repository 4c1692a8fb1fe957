// The online softmax that all forward attention kernels share.
//
// Keys are processed in tiles of 64 at absolute positions, in ascending order. Probabilities are rounded relative to a
// running maximum that depends only on the row's scores. The state is reset every SPLIT_KEYS keys, and these KV splits
// are merged in ascending order, so that different blocks can compute them. A fully masked tile or split does not
// change any bit of a row's state, so a row's result does not depend on the other rows of its block.
#pragma once
#include "attention/tile.cuh"

// Lower than every score, but finite, so that a row whose keys are all masked gives no NaN.
constexpr float INITIAL_ROW_MAX = -1e30f;
// A row's maximum is updated only if a probability would exceed 2 to this power, which is rare after the first tile.
constexpr float RESCALE_THRESHOLD = 6;

// Merges the state of the previous KV splits with that of the next split, relative to their common maximum.
struct SplitMerger {
  float row_max;
  float previous_weight;
  float next_weight;

  DEVICE SplitMerger(float previous_max, float next_max, float scale)
      : row_max(fmaxf(previous_max, next_max)),
        previous_weight(fast_exp2((previous_max - row_max) * scale)),
        next_weight(fast_exp2((next_max - row_max) * scale)) {}
  DEVICE float merge_values(float previous, float next) const {
    return fmaf(next, next_weight, previous * previous_weight);
  }
};

// Returns the base-2 logarithm of the softmax denominator.
DEVICE float compute_logsumexp(float row_max, float row_sum, float scale) {
  return fmaf(row_max, scale, log2f(row_sum));
}

// A lane's state within one KV split: for its upper row, and also for its lower row if HALVES is 2.
template <int HALVES>
struct alignas(16) OnlineSoftmax {
  float accumulators[HEAD_DIM / 2];
  float row_max[HALVES];
  float row_sum[HALVES];

  static DEVICE OnlineSoftmax create_empty() {
    OnlineSoftmax softmax = {};
    softmax.row_max[0] = softmax.row_max[HALVES - 1] = INITIAL_ROW_MAX;
    return softmax;
  }

  // Calls `callback(value, half)` for the elements of `values` in the first HALVES rows, in ascending order.
  template <int SIZE, class Callback>
  static DEVICE void for_each_element(float (&values)[SIZE], Callback callback) {
    UNROLL for (int index = 0; index < SIZE; index++) {
      if (index / 2 % 2 < HALVES) callback(values[index], index / 2 % 2 % HALVES);
    }
  }

  // Converts the `scores` of a tile to unnormalized probabilities. Returns whether the accumulators must be rescaled,
  // in which case it sets `corrections`.
  DEVICE bool update_online_softmax(float (&scores)[TILE_KEYS / 2], float scale, float (&corrections)[HALVES]) {
    float tile_max[HALVES] = {};
    auto exceeds_threshold = [&](int half) { return (tile_max[half] - row_max[half]) * scale > RESCALE_THRESHOLD; };
    UNROLL for (int half = 0; half < HALVES; half++) {
      tile_max[half] = fmaxf(scores[2 * half], scores[2 * half + 1]);
      UNROLL for (int index = 2 * half + 4; index < TILE_KEYS / 2; index += 4) {
        tile_max[half] = fmaxf(tile_max[half], fmaxf(scores[index], scores[index + 1]));
      }
    }
    bool needs_rescale = __any_sync(FULL_WARP_MASK, exceeds_threshold(0) || exceeds_threshold(HALVES - 1));
    if (needs_rescale) {
      UNROLL for (int half = 0; half < HALVES; half++) {
        tile_max[half] = warp_reduce<MaxOp>(tile_max[half], 4);
        float new_max = exceeds_threshold(half) ? tile_max[half] : row_max[half];
        corrections[half] = fast_exp2((row_max[half] - new_max) * scale);
        row_max[half] = new_max;
        row_sum[half] *= corrections[half];
      }
    }
    for_each_element(scores, [&](float& score, int half) {
      score = fast_exp2(fmaf(score, scale, -row_max[half] * scale));
      row_sum[half] += score;
    });
    return needs_rescale;
  }

  // Rescales the accumulators, and rounds `probabilities` to the `fragments` that multiply the tile's values.
  DEVICE void prepare_value_mma(bool needs_rescale, const float (&corrections)[HALVES],
                                const float (&probabilities)[TILE_KEYS / 2], Fragment (&fragments)[4]) {
    if (needs_rescale) {
      for_each_element(accumulators, [&](float& accumulator, int half) { accumulator *= corrections[half]; });
    }
    UNROLL for (int step = 0; step < 4; step++) {
      fragments[step] = convert_to_fragment(probabilities + 8 * step);
      if (HALVES == 1) fragments[step].registers[1] = fragments[step].registers[3] = 0;
    }
  }

  // Ends a KV split: gives each of a row's four lanes the sum over all of them.
  DEVICE void reduce_row_sums() {
    UNROLL for (int half = 0; half < HALVES; half++) row_sum[half] = warp_reduce<SumOp>(row_sum[half], 4);
  }

  DEVICE void normalize_accumulators() {
    float inverse_sums[2] = {1.0f / row_sum[0], 1.0f / row_sum[HALVES - 1]};
    for_each_element(accumulators, [&](float& accumulator, int half) { accumulator *= inverse_sums[half]; });
  }
};
