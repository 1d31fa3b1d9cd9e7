// How a warp of `latent_fused` streams its steps of the row's earlier keys through its ring.
#pragma once

#include <graphpdl/latent_attention/sm90/shape.cuh>

namespace graphpdl {

// Each step is one group of copies, also past the last.
template <class S>
class StepRing {
  using Id = typename Pages<S>::Id;
  using Position = Index<S::kWidePositions>;
  static_assert(S::kStages == 2);

 public:
  // The row's position, and this lane's page in the first step.
  struct Indices {
    Position position;
    Id page;
  };

  __device__ __forceinline__ StepRing(const Pages<S>& pages, const Position* position,
                                      typename S::Stage* ring, int warp)
      : pages_(pages), position_(position), ring_(ring), own_key_(warp * kStepKeys + S::lane()) {}

  __device__ __forceinline__ Indices guess(int step) const {
    return {early_guess(position_), early_guess(pages_.entry(0, key_of(step)))};
  }

  // For the first step. It asks for the second's page too.
  __device__ __forceinline__ Indices read() {
    next_ = pages_.page_of(0, key_of(1));
    return {__ldcg(position_), pages_.page_of(0, key_of(0))};
  }

  __device__ __forceinline__ void prefetch(const Indices& guess, int step) const {
    if (key_of(step) >= pages_.checked(guess.position)) return;
    const uint4* entry = pages_.keys + pages_.slot_in(guess.page, key_of(step), 0);
    early_prefetch(entry + S::rank() * 8), early_prefetch(entry + S::kRank / 8);
  }

  // Fills the first stage. `refill(-1, position)` then fills the second.
  __device__ __forceinline__ void start(const Indices& indices) const {
    copy(0, indices.page, pages_.checked(indices.position));
  }

  // Starts over if the guess that it started from was wrong.
  __device__ __forceinline__ void confirm(const Indices& guess, const Indices& truth) {
    if (__any_sync(~0u, guess.position != truth.position || guess.page != truth.page)) [[unlikely]]
      await_copies<0>(), start(truth);
  }

  // A warp's steps count from 0.
  __device__ __forceinline__ const typename S::Stage& await(u32 step) const {
    await_copies<S::kStages - 1>();
    return ring_[step % S::kStages];
  }

  __device__ __forceinline__ void refill(int step, int position) {
    const Id page = next_;
    next_ = pages_.page_of(0, key_of(step + S::kStages + 1));
    __syncwarp();
    copy(step + S::kStages, page, position);
  }

 private:
  __device__ __forceinline__ int key_of(int step) const { return own_key_ + step * S::kRoundKeys; }

  __device__ __forceinline__ void copy(u32 step, Id page, int position) const {
    auto& stage = ring_[step % S::kStages];
    if (const int count = position - (key_of(step) - S::lane()); count >= 0) {
      const u32 slot = pages_.slot_in(page, key_of(step), 0);
      copy_slice<false>(shared_address(stage.latents), pages_.keys, slot + S::rank() * 8, count,
                        true);
      copy_vector_or_zeros(stage.turned + S::lane(),
                           pages_.keys + (slot + S::kRank / 8 + S::rank()), S::lane() < count);
    }
    close_copies();
  }

  const Pages<S>& pages_;
  const Position* const position_;
  typename S::Stage* const ring_;
  const int own_key_;
  Id next_;
};

}  // namespace graphpdl
