// Accounts memory as the card's caching allocator lays it out: rounded blocks, split from segments in two pools.
#include <iomanip>
#include <map>
#include <mutex>
#include <set>
#include <sstream>

#include "core.h"

namespace npu {

struct Span {
  size_t address, size, requested = 0;
  bool is_small, in_use = false;
  Span *previous = nullptr, *next = nullptr;
};

namespace {

using c10::CachingAllocator::StatArray;
using c10::CachingDeviceAllocator::DeviceStats;

constexpr size_t kMiB = 1 << 20;
constexpr size_t kBlockUnit = 512, kSmallLimit = kMiB, kSmallSegment = 2 * kMiB;
constexpr size_t kSharedSegment = 20 * kMiB, kOwnSegmentFrom = 10 * kMiB, kSegmentUnit = 2 * kMiB;
constexpr size_t kBatch = 256;

constexpr size_t round_up(size_t bytes, size_t unit) {
  return (bytes + unit - 1) / unit * unit;
}

struct BestFit {
  bool operator()(const Span* a, const Span* b) const {
    return a->size != b->size ? a->size < b->size : a->address < b->address;
  }
};

void add(StatArray& stat, const Span* span, size_t amount) {
  stat[0].increase(amount);
  stat[span->is_small ? 1 : 2].increase(amount);
}

void subtract(StatArray& stat, const Span* span, size_t amount) {
  stat[0].decrease(amount);
  stat[span->is_small ? 1 : 2].decrease(amount);
}

class CachingLedger final : public Ledger {
 public:
  CachingLedger(int device, size_t capacity, size_t padding, bool expandable)
      : device_(device), capacity_(capacity), allowed_(capacity), padding_(padding), expandable_(expandable) {}

  Span* charge(size_t bytes) override {
    TORCH_CHECK_WITH(
        OutOfMemoryError, bytes < (size_t{1} << 60), "NPU out of memory. Tried to allocate more than 1EB memory.");
    const size_t size = round_up(bytes + padding_, kBlockUnit);
    std::lock_guard lock(mutex_);
    promised_ += segment_size(size);
    if (pending_.size() >= kBatch || reserved() + promised_ > allowed_) {
      settle();
      if (!best_fit(size)) new_segment(size);  // which may fail
    }
    return pending_.emplace_back(new_span({0, size, bytes, size <= kSmallLimit}));
  }

  void refund(Span* span) override {
    std::lock_guard lock(mutex_);
    pending_.push_back(span);
  }

  bool fits(size_t bytes) override {
    const auto lock = settled();
    if (bytes > allowed_) return false;
    const size_t size = round_up(bytes + padding_, kBlockUnit);
    return reserved() + segment_size(size) <= allowed_ || best_fit(size);
  }

  void empty_cache() override {
    const auto lock = settled();
    release_idle_segments();
  }

  void set_fraction(double fraction) override {
    const auto lock = settled();
    allowed_ = static_cast<size_t>(fraction * capacity_);
  }

  void reset_peaks() override {
    for_each_stat([](auto& stat) { stat.reset_peak(); });
  }

  void reset_totals() override {
    for_each_stat([](auto& stat) { stat.reset_accumulated(); });
    stats_.num_alloc_retries = stats_.num_ooms = stats_.num_device_alloc = stats_.num_device_free = 0;
  }

  size_t take_recent_peak() override {
    const auto lock = settled();
    return std::exchange(recent_peak_, allocated());
  }

  std::pair<size_t, size_t> free_and_total() override {
    const auto lock = settled();
    return {capacity_ - reserved(), capacity_};
  }

  DeviceStats stats() override {
    const auto lock = settled();
    DeviceStats stats = stats_;
    // Work is never in flight, so a block is active exactly while it is allocated.
    stats.active = stats.allocation;
    stats.active_bytes = stats.allocated_bytes;
    stats.max_split_size = -1;
    return stats;
  }

  std::vector<SegmentReport> segments() override {
    const auto lock = settled();
    std::vector<SegmentReport> reports;
    for (const auto& [address, first] : segments_) {
      reports.push_back({address, first->is_small, {}});
      for (const Span* span = first; span; span = span->next)
        reports.back().blocks.emplace_back(span->size, span->requested, span->in_use);
    }
    return reports;
  }

 private:
  using Pool = std::set<Span*, BestFit>;

  // Between two kernels the books fall out of the CPU's cache. So charges that cannot fail, and refunds, wait in order
  // until there is a batch of them or someone reads the books.
  void settle() {
    for (const Span* span : pending_) __builtin_prefetch(span);
    for (Span* span : pending_) span->in_use ? vacate(span) : place(span);
    pending_.clear();
    promised_ = 0;
  }

  std::unique_lock<std::mutex> settled() {
    std::unique_lock lock(mutex_);
    settle();
    return lock;
  }

  // The span takes the front of the idle one that fits it best.
  void place(Span* span) {
    Span* idle = best_fit(span->size);
    if (!idle) idle = new_segment(span->size);
    auto node = unlist(idle);
    span->address = idle->address;
    span->previous = std::exchange(idle->previous, span);
    span->next = idle;
    (span->previous ? span->previous->next : segments_[span->address]) = span;
    idle->address += span->size;
    idle->size -= span->size;
    if (idle->size >= (span->is_small || expandable_ ? kBlockUnit : kSmallLimit + 1)) list(idle, std::move(node));
    else absorb_next(span);
    span->in_use = true;
    count_use(span, add);
    recent_peak_ = std::max(recent_peak_, allocated());
  }

  void vacate(Span* span) {
    count_use(span, subtract);
    span->in_use = false;
    span->requested = 0;
    Pool::node_type node;
    if (span->next && !span->next->in_use) {
      node = unlist(span->next);
      absorb_next(span);
    }
    if (span->previous && !span->previous->in_use) {
      span = span->previous;
      node = unlist(span);
      absorb_next(span);
    }
    list(span, std::move(node));
  }

  size_t allocated() const { return stats_.allocated_bytes[0].current; }
  size_t reserved() const { return stats_.reserved_bytes[0].current; }

  size_t segment_size(size_t size) const {
    if (size <= kSmallLimit) return kSmallSegment;
    return size < kOwnSegmentFrom && !expandable_ ? kSharedSegment : round_up(size, kSegmentUnit);
  }

  Span* best_fit(size_t size) {
    Span wanted{0, size, 0, size <= kSmallLimit};
    const Pool& pool = idle_[wanted.is_small];
    const auto found = pool.lower_bound(&wanted);
    if (found == pool.end()) return nullptr;
    // Expandable segments do not fragment. A segment for each large block, of just its size, comes to the same.
    return expandable_ && !wanted.is_small && (*found)->size > segment_size(size) ? nullptr : *found;
  }

  Span* new_segment(size_t size) {
    const size_t bytes = segment_size(size);
    const bool is_full = reserved() + bytes > allowed_;
    stats_.num_alloc_retries += is_full;
    if (is_full || expandable_) release_idle_segments();
    if (reserved() + bytes > allowed_) raise_out_of_memory(bytes);
    Span* span = segments_[next_address_] = new_span({next_address_, bytes, 0, size <= kSmallLimit});
    next_address_ += bytes;
    add(stats_.segment, span, 1);
    add(stats_.reserved_bytes, span, bytes);
    ++stats_.num_device_alloc;
    list(span, {});
    return span;
  }

  void release_idle_segments() {
    for (auto entry = segments_.begin(); entry != segments_.end();) {
      Span* span = entry->second;
      if (span->in_use || span->next) {
        ++entry;
        continue;
      }
      unlist(span);
      subtract(stats_.segment, span, 1);
      subtract(stats_.reserved_bytes, span, span->size);
      ++stats_.num_device_free;
      spare_.push_back(span);
      entry = segments_.erase(entry);
    }
  }

  // Set nodes are passed along so that the usual charge and refund allocate none.
  void list(Span* span, Pool::node_type node) {
    count_idle(span, add);
    if (node) {
      node.value() = span;
      idle_[span->is_small].insert(std::move(node));
    } else {
      idle_[span->is_small].insert(span);
    }
  }

  Pool::node_type unlist(Span* span) {
    count_idle(span, subtract);
    return idle_[span->is_small].extract(span);
  }

  // Spans are kept for reuse: freed in batches, they would make malloc tidy its heap again and again.
  Span* new_span(const Span& value) {
    if (spare_.empty()) return new Span(value);
    Span* span = spare_.back();
    spare_.pop_back();
    return &(*span = value);
  }

  void absorb_next(Span* span) {
    Span* next = span->next;
    span->size += next->size;
    span->next = next->next;
    if (span->next) span->next->previous = span;
    spare_.push_back(next);
  }

  template <typename Change>
  void count_use(const Span* span, Change change) {
    change(stats_.allocation, span, 1);
    change(stats_.allocated_bytes, span, span->size);
    change(stats_.requested_bytes, span, span->requested);
  }

  template <typename Change>
  void count_idle(const Span* span, Change change) {
    if (!span->previous && !span->next) return;
    change(stats_.inactive_split, span, 1);
    change(stats_.inactive_split_bytes, span, span->size);
  }

  template <typename Visit>
  void for_each_stat(Visit visit) {
    const auto lock = settled();
    for (StatArray* pools : {&stats_.allocation, &stats_.segment, &stats_.inactive_split, &stats_.allocated_bytes,
                             &stats_.reserved_bytes, &stats_.inactive_split_bytes, &stats_.requested_bytes})
      for (auto& stat : *pools) visit(stat);
  }

  void raise_out_of_memory(size_t bytes) {
    ++stats_.num_ooms;
    const std::string in_use = format_size(allocated());
    TORCH_CHECK_WITH(
        OutOfMemoryError, false, "NPU out of memory. Tried to allocate ", format_size(bytes), " (NPU ", device_, "; ",
        format_size(capacity_), " total capacity; ", in_use, " already allocated; ", in_use, " current active; ",
        format_size(capacity_ - reserved()), " free; ", allowed_ < capacity_ ? format_size(allowed_) + " allowed; " : "",
        format_size(reserved()), " reserved in total by PyTorch).",
        "If reserved memory is >> allocated memory try setting max_split_size_mb to avoid fragmentation.");
  }

  const int device_;
  const size_t capacity_;
  size_t allowed_;
  const size_t padding_;
  const bool expandable_;
  std::mutex mutex_;
  std::vector<Span*> pending_;  // each is there once for its charge and once for its refund
  size_t promised_ = 0;  // the most that the pending charges can reserve
  std::vector<Span*> spare_;
  Pool idle_[2];
  std::map<size_t, Span*> segments_;
  size_t next_address_ = kSegmentUnit, recent_peak_ = 0;
  DeviceStats stats_;
};

Ledger* ledgers[kMaxDevices];

}  // namespace

void open_ledgers(int device_count, size_t capacity, size_t padding, bool expandable_segments) {
  for (int device = 0; device < device_count; ++device)
    ledgers[device] = new CachingLedger(device, capacity, padding, expandable_segments);
}

Ledger& ledger(DeviceIndex device) {
  return *ledgers[device];
}

std::string format_size(size_t bytes) {
  if (bytes <= 1024) return std::to_string(bytes) + " bytes";
  const int power = bytes <= kMiB ? 1 : bytes <= 1024 * kMiB ? 2 : 3;
  std::ostringstream text;
  text << std::fixed << std::setprecision(2) << double(bytes) / (size_t{1} << 10 * power) << ' ' << " KMG"[power] << "iB";
  return text.str();
}

}  // namespace npu
