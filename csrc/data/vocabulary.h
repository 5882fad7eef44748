// From a column's tokens to their ids, for files and for requests alike.
//
// An open hash table whose slots hold each token's first eight bytes, so that most lookups are one read of
// memory. Those reads are scattered, and a Python dict would wait for several of them a token. Here they
// overlap.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <vector>

namespace fastctr {

class Vocabulary {
 public:
  // token(n) and id(n), which is above 0, for n below `count`.
  template <class Token, class Id>
  Vocabulary(int64_t count, const Token& token, const Id& id)
      : shift_(64 - std::bit_width(static_cast<uint64_t>(count + count / 2 + 1))),
        slots_(uint64_t{1} << (64 - shift_)) {
    for (int64_t n = 0; n < count; ++n) {
      const Key key = key_of(token(n));
      Slot& slot = slots_[place_of(key)];
      if (slot.id) continue;
      slot = {key.head, static_cast<uint32_t>(key.text.size()), id(n)};
      if (key.text.size() <= sizeof(key.head)) continue;
      tails_.resize(slots_.size());
      tails_[&slot - slots_.data()] = tail_bytes_.size();
      tail_bytes_ += key.text.substr(sizeof(key.head));
    }
  }

  // ids[n] = the id of token(n, spare) in vocabulary(n), or 0. `spare` is room for a token that must be
  // formed.
  template <class Owner, class Token>
  static void find(int64_t count, const Owner& vocabulary, const Token& token, int32_t* ids) {
    constexpr int64_t kRun = 32;
    Key keys[kRun];
    Spare spares[kRun];
    for (int64_t first = 0; first < count; first += kRun) {
      const int64_t length = std::min(kRun, count - first);
      const Vocabulary* owners[kRun];
      for (int64_t n = 0; n < length; ++n) {
        owners[n] = vocabulary(first + n);
        keys[n] = key_of(token(first + n, spares[n]));
        __builtin_prefetch(&owners[n]->slots_[keys[n].hash >> owners[n]->shift_]);
      }
      for (int64_t n = 0; n < length; ++n)
        ids[first + n] = owners[n]->slots_[owners[n]->place_of(keys[n])].id;
    }
  }

  using Spare = char[24];

 private:
  struct Key {
    std::string_view text;
    uint64_t head, hash;
  };
  struct Slot {
    uint64_t head = 0;
    uint32_t length = 0;
    int32_t id = 0;  // 0 if it is free
  };

  // Up to eight bytes from `start` on, padded with zeros.
  static uint64_t word_at(std::string_view text, size_t start) {
    uint64_t word = 0;
    if (start + sizeof(word) <= text.size()) {
      std::memcpy(&word, text.data() + start, sizeof(word));
      return word;
    }
    for (size_t n = start; n < text.size(); ++n) word = word << 8 | static_cast<uint8_t>(text[n]);
    return word;
  }

  static Key key_of(std::string_view text) {
    const auto mixed = [](uint64_t h) {
      h = (h ^ h >> 32) * 0x9e3779b97f4a7c15u;
      return (h ^ h >> 29) * 0xbf58476d1ce4e5b9u;
    };
    const uint64_t head = word_at(text, 0);
    uint64_t hash = mixed(head + text.size());
    for (size_t start = sizeof(head); start < text.size(); start += sizeof(head))
      hash = mixed(hash ^ word_at(text, start));
    return {text, head, hash};
  }

  // Of the key's slot, or else of the free one that it would take.
  uint64_t place_of(const Key& key) const {
    for (uint64_t place = key.hash >> shift_;; place = (place + 1) & (slots_.size() - 1)) {
      const Slot& slot = slots_[place];
      if (!slot.id) return place;
      if (slot.head != key.head || slot.length != key.text.size()) continue;
      if (slot.length <= sizeof(key.head)) return place;
      const std::string_view tail = key.text.substr(sizeof(key.head));
      if (std::memcmp(tail_bytes_.data() + tails_[place], tail.data(), tail.size()) == 0) return place;
    }
  }

  int shift_;
  std::vector<Slot> slots_;
  std::vector<uint64_t> tails_;  // for each slot, where in `tail_bytes_` the rest of its token starts
  std::string tail_bytes_;
};

}  // namespace fastctr
