#include "python/engine_log.h"

#include <iostream>
#include <utility>

#include "core/call.h"

namespace trtc {
namespace {

struct Listener {
  std::string line;
  std::optional<std::string> error;

  void hear(char character) {
    if (character != '\n') return line.push_back(character);
    const std::string whole = std::exchange(line, {});
    const size_t prefix = whole.find("[Torch-TensorRT");
    if (error || prefix == std::string::npos || whole.find("ERROR: ") > prefix) return;
    error = "TensorRT refused to run an engine: " + whole.substr(prefix);
    // Later collectives would send its unwritten outputs to the peers.
    if (current_call() != 0) report_failure(error->c_str());
  }
};

thread_local std::optional<Listener> listener;

// It has no buffer, so threads share no state in it.
class Tee : public std::streambuf {
 public:
  Tee() : stock_(std::cerr.rdbuf()) { std::cerr.rdbuf(this); }

 private:
  std::streamsize xsputn(const char* text, std::streamsize count) override {
    const std::streamsize written = stock_ ? stock_->sputn(text, count) : count;
    for (std::streamsize i = 0; listener && i < count; ++i) listener->hear(text[i]);
    return written;
  }
  int_type overflow(int_type value) override {
    if (value == traits_type::eof()) return traits_type::not_eof(value);
    const char character = traits_type::to_char_type(value);
    return xsputn(&character, 1) == 1 ? value : traits_type::eof();
  }
  int sync() override { return stock_ ? stock_->pubsync() : 0; }

  std::streambuf* const stock_;
};

}  // namespace

void listen_to_engine_log() {
  // Never destroyed, since exit handlers still write.
  [[maybe_unused]] static const Tee* const tee = new Tee;
  listener.emplace();
}

std::optional<std::string> stop_listening_to_engine_log() {
  const std::optional<Listener> ended = std::exchange(listener, std::nullopt);
  return ended ? ended->error : std::nullopt;
}

}  // namespace trtc
