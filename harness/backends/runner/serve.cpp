#include "harness/backends/runner/serve.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <cstdio>
#include <deque>

#include "harness/backends/protocol/descriptors.hpp"
#include "harness/backends/runner/rank_work.hpp"
#include "harness/transport/thread_ranks.hpp"

namespace seamcheck::backends {
namespace {

class Worker {
 public:
  Worker(LineSocket& socket, LoadedBackend loaded)
      : socket_(socket), loaded_(std::move(loaded)), ranks_(loaded_.device()) {}

  void serve() {
    socket_.send(encode(Greeting{loaded_.info}));
    for (std::string line; socket_.receive(line) == LineSocket::Result::done;) {
      Reply reply;
      const Outcome thrown =
          transport::outcome_of([&] { reply.outcome = answer(decode_request(line)); });
      if (thrown.kind != Outcome::Kind::ok) reply.outcome = thrown;
      // A stray write on the host may have hit the heap; a fault on a card lasts until exit.
      reply.restart = loaded_.card
                          ? reply.outcome.kind != Outcome::Kind::ok && !loaded_.card->drain()
                          : reply.outcome.workspace_overrun;
      socket_.send(encode(reply));
    }
  }

 private:
  Outcome answer(const Request& request) {
    check_support_on_every_rank(*loaded_.backend, request.job);
    return request.order.run ? run(request) : Outcome{};
  }

  Outcome run(const Request& request) {
    const std::vector<RankJob>& jobs = request.job.ranks;
    arena_.map(request.order.arena_bytes);
    if (!fits(request.job, arena_.bytes().size()))
      return error_outcome("the job does not fit its arena");
    while (buffers_.size() < jobs.size()) buffers_.emplace_back(loaded_.device(), exact_);

    std::vector<Outcome> outcomes(jobs.size());
    const auto execute = [&](Communicator& communicator, void* stream) {
      const int rank = communicator.rank();
      std::byte* const bytes = arena_.bytes().data() + jobs[rank].begin;
      outcomes[rank] =
          run_rank({*loaded_.backend, request, buffers_[rank], bytes}, communicator, stream);
    };
    const auto give_up = [&](const std::string& message) {
      socket_.send(encode(Reply{.outcome = error_outcome(message), .restart = true}));
      _exit(1);
    };
    ranks_.run(static_cast<int>(jobs.size()), execute, {request.order.timeout_seconds, give_up});
    return merge_outcomes(outcomes);
  }

  LineSocket& socket_;
  Arena arena_{FileDescriptor(kArenaDescriptor, "use the arena")};
  bool exact_ = wants_exact_allocations();
  LoadedBackend loaded_;
  std::deque<RankBuffers> buffers_;
  transport::ThreadRanks ranks_;
};

}  // namespace

int serve_judge(const std::function<LoadedBackend()>& load) {
  // A program that the backend starts has no business with either.
  if (fcntl(kSocketDescriptor, F_SETFD, FD_CLOEXEC) != 0 ||
      fcntl(kArenaDescriptor, F_SETFD, FD_CLOEXEC) != 0) {
    std::fputs("A worker is started by `seamcheck run`, not by hand\n", stderr);
    return 2;
  }
  std::setvbuf(stdout, nullptr, _IOLBF, 0);  // What a backend prints before it crashes is kept.
  report_crashes(kSocketDescriptor, "{\"crashed_rank\":", "}\n");
  LineSocket socket(FileDescriptor(kSocketDescriptor, "use the socket"));
  try {
    Worker(socket, load()).serve();
    return 0;
  } catch (const std::exception& error) {
    socket.send(encode(Greeting{.failure = error.what()}));
    return 2;
  }
}

}  // namespace seamcheck::backends
