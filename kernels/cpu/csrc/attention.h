// The attention operator: checks a batch and cuts it into tasks for attention_worker.h.
#pragma once

#include <span>
#include <vector>

#include "attention_worker.h"
#include "op.h"

namespace volery {

// Tasks that one thread runs together.
struct AttentionJob {
  size_t first, count;
  int shared;
};

template <class T>
void run_attention(const AttentionShape& shape, const T* cache,
                   std::span<const AttentionTask> tasks, const std::vector<AttentionJob>& jobs) {
  const bool wide = shape.block_size % kLanes == 0 && shape.dim % (2 * kLanes) == 0;
  parallel_for(jobs.size(), 1, [&](int64_t i) {
    thread_local AttentionWorker<kLanes, T> worker;
    thread_local AttentionWorker<4, T> narrow_worker;
    const AttentionJob& job = jobs[jobs.size() - 1 - i];  // the last are the longest
    const auto own = tasks.subspan(job.first, job.count);
    if (wide) return worker.run(shape, cache, own, job.shared);
    narrow_worker.run(shape, cache, own, job.shared);
  });
}

inline Tensor attention(const Tensor& q, const Tensor& cache, const Tensor& query_starts,
                        const Tensor& kv_lens, const Tensor& table_starts,
                        const Tensor& block_table, const MaybeTensor& gaps,
                        const MaybeTensor& suffixes, const MaybeTensor& members,
                        const MaybeTensor& group_starts, const MaybeTensor& shared_lens,
                        int64_t window, const MaybeTensor& sinks) {
  const AttentionShape shape{q.size(1),
                             cache.size(2),
                             cache.size(3),
                             head_dim_of(cache),
                             suffixes ? suffixes->size(1) : 0,
                             cache.stride(1),
                             window};
  const auto [heads, kv_heads, block_size, dim, suffix_width, block_stride, _] = shape;
  TORCH_CHECK(q.size(2) == dim && heads % kv_heads == 0 && block_size % 4 == 0 && dim % 8 == 0,
              "volery::attention: q ", q.sizes(), " does not fit the cache ", cache.sizes());
  const auto starts = ints(query_starts), lens = ints(kv_lens), tables = ints(table_starts);
  const auto blocks = ints(block_table), gap = ints(gaps), suffix = ints(suffixes);
  const auto member = ints(members), groups = ints(group_starts), shared = ints(shared_lens);
  const size_t sequences = lens.size();
  TORCH_CHECK(starts.size() == sequences + 1 && tables.size() == sequences &&
                  (!gaps || gaps->numel() == 2 * q.size(0)) &&
                  (!suffixes || suffixes->size(0) == q.size(0)) &&
                  (!members || (shared.size() == sequences && !gaps && !suffixes)) &&
                  !(suffixes && cache.scalar_type() == at::kChar) &&
                  !(window && (gaps || suffixes || members)) && (!sinks || sinks->numel() == heads),
              "volery::attention: the batch's tensors do not fit each other");
  const int64_t slots = cache.size(1) * block_size;
  TORCH_CHECK(std::ranges::all_of(suffix, [&](int slot) { return -1 <= slot && slot < slots; }),
              "volery::attention: a suffix lies outside the cache");

  Tensor result = new_result(q.sizes());
  const float* queries = data(q);
  float* out = data(result);
  std::vector<AttentionTask> tasks;
  std::vector<AttentionJob> jobs;
  auto add_task = [&](size_t s, int64_t h, int t, int tokens) {
    const int64_t row = (t * shape.heads + h * shape.heads / shape.kv_heads) * shape.dim;
    const int64_t tile = h * shape.block_size * cache.size(4);
    tasks.push_back({queries + row, out + row, tile, cache.stride(0) + tile, &blocks[tables[s]],
                     gaps ? &gap[2 * t] : nullptr,
                     suffixes ? &suffix[t * shape.suffix_width] : nullptr,
                     sinks ? data(*sinks) + h * shape.heads / shape.kv_heads : nullptr, tokens,
                     suffixes ? lens[s] : lens[s] - (starts[s + 1] - t) + tokens});
  };

  const int task_tokens = std::max<int>(1, kTaskRows * kv_heads / heads);
  for (size_t s = 0; s < sequences; ++s) {
    const int end = starts[s + 1];
    TORCH_CHECK(end <= q.size(0) && (suffixes || end - starts[s] <= lens[s]) &&
                    tables[s] + ceil_div(lens[s], block_size) <= std::ssize(blocks),
                "volery::attention: sequence ", s, " lies outside the batch");
    for (int64_t h = 0; h < kv_heads && !(members && shared[s]); ++h) {
      for (int t = starts[s]; t < end; t += task_tokens) {
        jobs.push_back({tasks.size(), 1, 0});
        add_task(s, h, t, std::min(task_tokens, end - t));
      }
    }
  }

  // A group is cut only as far as it takes to give each thread a few jobs.
  const int64_t even = ceil_div(member.size() * kv_heads, 3 * at::get_num_threads());
  const int most = std::clamp<int64_t>(even, 2, std::max(task_tokens, 2));
  for (size_t g = 0; g + 1 < groups.size(); ++g) {
    TORCH_CHECK(0 <= groups[g] && groups[g + 1] <= std::ssize(member), "volery::attention: group ",
                g, " lies outside the members");
    for (int64_t h = 0; h < kv_heads; ++h) {
      for (int m = groups[g]; m < groups[g + 1]; ++m) {
        const size_t s = member[m];
        TORCH_CHECK(s < sequences && starts[s + 1] - starts[s] == 1 && shared[s] < lens[s] &&
                        shared[s] % block_size == 0,
                    "volery::attention: sequence ", s, " cannot be in a group");
        if ((m - groups[g]) % most == 0) jobs.push_back({tasks.size(), 0, shared[s]});
        ++jobs.back().count;
        add_task(s, h, starts[s], 1);
      }
    }
  }

  with_cache(cache, [&](const auto* elements) { run_attention(shape, elements, tasks, jobs); });
  return result;
}

}  // namespace volery
