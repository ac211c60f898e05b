#pragma once

#include <cstddef>
#include <string>

// What a rank does when it gets SIGTERM, before whatever the program does: it prints its last
// words, and notes the time in its journal.
//
// The handler may interrupt the very thread that holds the engine, so it cannot ask anything of it.
// The engine leaves the text ready instead.
namespace accl::runtime {

// Puts the handler in front of the program's own, or of the default action, while a rank has
// something to say or note, and takes it away after. Call it again from time to time, since the
// program may replace it. A signal that is ignored stays so.
void watch_for_sigterm();

// One rank's part in that.
class LastWords {
 public:
  // The note in a journal is one line of JSON, of at most this many bytes.
  static constexpr std::size_t kMostNoteBytes = 64;

  LastWords();
  LastWords(const LastWords&) = delete;
  LastWords& operator=(const LastWords&) = delete;
  ~LastWords();

  // Empty for none.
  void set_text(std::string text);
  // The file must stay open for as long as this object lasts.
  void note_in(int file, std::size_t offset);

  struct Slot;

 private:
  Slot* slot_ = nullptr;  // Null in a process with very many ranks.
};

}  // namespace accl::runtime
