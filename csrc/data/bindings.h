// fastctr._C.Vocabulary, on NumPy's arrays. A text is the bytes of `content` from its start to its end.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <charconv>
#include <cmath>
#include <stdexcept>

#include "data/vocabulary.h"

namespace fastctr {
namespace vocabulary_bindings {

namespace py = pybind11;

template <class T>
using Array = py::array_t<T, py::array::c_style | py::array::forcecast>;
using Vocabularies = std::vector<const Vocabulary*>;

struct Texts {
  std::string_view content;
  const int64_t *starts, *ends;

  Texts(std::string_view content, const Array<int64_t>& start_array, const Array<int64_t>& end_array)
      : content(content), starts(start_array.data()), ends(end_array.data()) {
    const int64_t count = start_array.size();
    bool fits = end_array.size() == count;
    for (int64_t n = 0; fits && n < count; ++n) {
      fits = 0 <= starts[n] && starts[n] <= ends[n] && ends[n] <= std::ssize(content);
    }
    if (!fits) throw std::invalid_argument("each text must lie within the content");
  }

  std::string_view operator()(int64_t n) const {
    return {content.data() + starts[n], content.data() + ends[n]};
  }
};

inline Vocabulary build(std::string_view content, const Array<int64_t>& starts, const Array<int64_t>& ends,
                        const Array<int32_t>& id_array) {
  const Texts texts(content, starts, ends);
  const int32_t* ids = id_array.data();
  const int64_t count = starts.size();
  if (id_array.size() != count) throw std::invalid_argument("each token needs an id");
  const py::gil_scoped_release unlocked;
  return Vocabulary(count, texts, [=](int64_t n) { return ids[n]; });
}

// `cells` has a row for each vocabulary, and so has the result.
template <class Token>
Array<int32_t> find(const Vocabularies& vocabularies, const py::array& cells, const Token& token) {
  const bool all_given = std::count(vocabularies.begin(), vocabularies.end(), nullptr) == 0;
  if (cells.ndim() != 2 || cells.shape(0) != std::ssize(vocabularies) || !all_given) {
    throw std::invalid_argument("each vocabulary needs a row of cells");
  }
  const int64_t count = cells.size(), length = cells.shape(1);
  Array<int32_t> ids({cells.shape(0), cells.shape(1)});
  int32_t* results = ids.mutable_data();
  // A request is over before another thread could take the lock and give it back.
  std::optional<py::gil_scoped_release> unlocked;
  if (count > 1 << 12) unlocked.emplace();
  Vocabulary::find(count, [&](int64_t n) { return vocabularies[n / length]; }, token, results);
  unlocked.reset();
  return ids;
}

inline Array<int32_t> find_texts(const Vocabularies& vocabularies, std::string_view content,
                                 const Array<int64_t>& starts, const Array<int64_t>& ends) {
  const Texts texts(content, starts, ends);
  return find(vocabularies, starts, [&](int64_t n, Vocabulary::Spare&) { return texts(n); });
}

// A whole number's token is its digits, and NaN's is empty.
inline Array<int32_t> find_numbers(const Vocabularies& vocabularies, const Array<double>& number_array) {
  const double* numbers = number_array.data();
  const auto is_odd = [](double x) { return std::abs(x) >= 0x1p53 || std::abs(x - std::trunc(x)) > 0; };
  if (std::any_of(numbers, numbers + number_array.size(), is_odd)) {
    throw std::invalid_argument("each number must be whole and below 2^53, or NaN");
  }
  return find(vocabularies, number_array, [=](int64_t n, Vocabulary::Spare& spare) -> std::string_view {
    if (std::isnan(numbers[n])) return {};
    return {spare, std::to_chars(spare, std::end(spare), static_cast<int64_t>(numbers[n])).ptr};
  });
}

}  // namespace vocabulary_bindings

inline void bind_vocabulary(pybind11::module_& module) {
  using namespace vocabulary_bindings;
  py::class_<Vocabulary>(module, "Vocabulary").def(py::init(&build));
  module.def("find_texts", &find_texts, "The ids of texts, with 0 for an unknown one.");
  module.def("find_numbers", &find_numbers, "The same for whole numbers.");
}

}  // namespace fastctr
