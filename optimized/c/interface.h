/* The plans behind a C interface, for seamcheck.kernels. The two sides ship together, so it has no
 * version. Planning is rare and takes JSON; a run takes addresses alone. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

enum SeamcheckKernelsStatus {
  SEAMCHECK_KERNELS_DONE,
  SEAMCHECK_KERNELS_INVALID,
  SEAMCHECK_KERNELS_UNSUPPORTED,
  SEAMCHECK_KERNELS_FAILED
};

/* One pass of one op, for tensors of given shapes and strides. */
struct SeamcheckPlan;

struct SeamcheckKernelsTransfer {
  int64_t peer;
  void* data;
  size_t bytes;
};

/* Every field has 8 bytes. The addresses of the request's tensors follow, in the request's order.
 */
struct SeamcheckKernelsRun {
  void* workspace; /* Of the size that planning gave, at any alignment. */
  void* stream;
  int64_t threads; /* For the CPU kernels. */
  /* Over several ranks, these act as in core/communicator.hpp, and return 0 if all went well. */
  int (*start)(const struct SeamcheckKernelsTransfer* sends, size_t send_count,
               const struct SeamcheckKernelsTransfer* receives, size_t receive_count);
  int (*wait)(void);
};

/* After each function below, this thread's reply holds JSON, or the reason for a failure. */
const char* seamcheck_kernels_reply(void);

/* Replies with each op's sizes, options and tensors. */
int seamcheck_kernels_signatures(void);

/* Replies with the size of the workspace, and the inputs of which a run needs dense copies. */
int seamcheck_kernels_plan(const char* request, struct SeamcheckPlan** plan);
void seamcheck_kernels_release(struct SeamcheckPlan* plan);

/* Queues the pass on the stream, and replies only if it fails. */
int seamcheck_kernels_run(const struct SeamcheckPlan* plan, const struct SeamcheckKernelsRun* run);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
