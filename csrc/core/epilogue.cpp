#include "core/epilogue.h"

#include <algorithm>
#include <deque>
#include <iterator>
#include <limits>

#include "core/collective.h"
#include "core/error.h"

namespace trtc {
namespace {

Step parse_step(const std::string& text) {
  std::istringstream stream(text);
  // A host program may have set a locale with a decimal comma.
  stream.imbue(std::locale::classic());
  std::string name;
  stream >> name;
  Step step{parse<StepKind>(name)};
  if (step.is_norm()) {
    double epsilon = -1;
    if (!(stream >> epsilon) || epsilon < 0 || epsilon > std::numeric_limits<float>::max()) {
      fail(name, " needs an epsilon of 0 or more");
    }
    step.epsilon = static_cast<float>(epsilon);
  }

  std::deque<std::string> words(std::istream_iterator<std::string>(stream), {});
  const auto takes = [&](const char* word) {
    const bool is_next = step.is_norm() && !words.empty() && words.front() == word;
    if (is_next) words.pop_front();
    return is_next;
  };
  step.rounds_first = takes("round");
  step.weight = takes("weight") ? Weight::Plain : takes("1+weight") ? Weight::PlusOne : Weight::None;
  step.shifts = takes("shift");
  if (!words.empty()) fail("'", words.front(), "' does not belong after ", name);
  return step;
}

}  // namespace

Epilogue::Epilogue(std::string_view text) : text_(text) {
  if (text == "none") return;
  std::istringstream steps(text_ + ",");
  for (std::string step; std::getline(steps, step, ',');) steps_.push_back(parse_step(step));
  if (steps_.size() > kMaxSteps) fail("an epilogue has at most ", kMaxSteps, " steps, not ", steps_.size());
}

size_t Epilogue::extra_count() const {
  size_t count = 0;
  for (const Step& step : steps_) {
    count += step.is_norm() ? (step.weight != Weight::None) + step.shifts : step.kind != StepKind::Keep;
  }
  return count;
}

size_t Epilogue::kept_count() const {
  return std::count_if(steps_.begin(), steps_.end(), [](const Step& step) { return step.kind == StepKind::Keep; });
}

}  // namespace trtc
