/* The boundary between Seamcheck and every backend, ours included.
 *
 * A plug-in is a shared library that exports seamcheck_backend(). Its functions are called on each
 * rank, from several threads at once, and must let no exception escape. Later versions only append
 * fields and flags. */
#ifndef SEAMCHECK_PLUGIN_H_
#define SEAMCHECK_PLUGIN_H_

#include <dlpack/dlpack.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define SEAMCHECK_ABI_VERSION 2
#define SEAMCHECK_MESSAGE_SIZE 1024

typedef enum SeamcheckStatus {
  SEAMCHECK_OK = 0,
  SEAMCHECK_UNSUPPORTED = 1, /* The backend does not serve this kind of case. */
  SEAMCHECK_REFUSED = 2,     /* The case is invalid. */
  SEAMCHECK_FAILED = 3
} SeamcheckStatus;

/* The reason that goes with any status but SEAMCHECK_OK. */
typedef struct SeamcheckMessage {
  char text[SEAMCHECK_MESSAGE_SIZE];
} SeamcheckMessage;

/* Always global, and in host memory. */
typedef struct SeamcheckLayout {
  int64_t sequences;
  int64_t axis_length;    /* T or S, before sharding. */
  const int64_t* seqlens; /* Real lengths, in every format. */
  /* Under thd there are sequences + 1 offsets. Under bshd and sbhd there are none, or some that
   * must be ignored. */
  int64_t offset_count;
  const int64_t* cu_seqlens;
  const int64_t* cu_seqlens_padded;
} SeamcheckLayout;

typedef enum SeamcheckValueKind {
  SEAMCHECK_INTEGER = 0, /* `real` holds it too. */
  SEAMCHECK_REAL = 1,
  SEAMCHECK_WORD = 2
} SeamcheckValueKind;

/* A size or an option. All that the backend knows are listed, defaults too. */
typedef struct SeamcheckParameter {
  const char* name;
  SeamcheckValueKind kind;
  int64_t integer;
  double real;
  const char* word;
} SeamcheckParameter;

/* This rank's part of an input or an output. Strides are always given. */
typedef struct SeamcheckTensor {
  const char* name;
  DLTensor tensor;
  int32_t is_output;
  int32_t skipped; /* The backend sets it on an output that it does not produce. */
} SeamcheckTensor;

typedef struct SeamcheckTransfer {
  int32_t peer;
  void* data; /* In the same memory as the tensors. */
  size_t bytes;
} SeamcheckTransfer;

/* One batch is in flight at a time. Transfers between two ranks match in order and size. */
typedef struct SeamcheckCommunicator {
  void* self;
  int32_t rank;
  int32_t size;
  /* Starts after the work queued on `stream`. Buffers are in use until wait() returns. */
  SeamcheckStatus (*start)(void* self, const SeamcheckTransfer* sends, size_t send_count,
                           const SeamcheckTransfer* receives, size_t receive_count, void* stream,
                           SeamcheckMessage* message);
  /* Work queued on `stream` afterwards sees the received data. It fails if a peer has failed, has
   * sent another size or has missed the deadline. */
  SeamcheckStatus (*wait)(void* self, void* stream, SeamcheckMessage* message);
} SeamcheckCommunicator;

typedef struct SeamcheckRequest {
  const char* op;
  const char* format;
  const char* dtype;
  const char* partition;
  const char* scheme; /* A hint; "auto" leaves the choice to the backend. */
  int32_t cp;
  int32_t sp;
  int32_t rank;
  int32_t gradients;
  int32_t deterministic;
  SeamcheckLayout layout;
  const SeamcheckLayout* key_layout; /* Null unless keys have lengths of their own. */
  size_t parameter_count;
  const SeamcheckParameter* parameters;
  size_t tensor_count;
  SeamcheckTensor* tensors;

  /* These, and the tensors' data, are null outside run(). */
  void* workspace;
  size_t workspace_bytes;
  void* stream; /* A cudaStream_t under SEAMCHECK_CUDA_TENSORS. */
  const SeamcheckCommunicator* communicator;
} SeamcheckRequest;

enum SeamcheckFlag {
  SEAMCHECK_CUDA_TENSORS = 1 << 0,      /* Wants device memory; the default is host memory. */
  SEAMCHECK_STRIDED_TENSORS = 1 << 1,   /* Takes views whose last axis alone is dense. */
  SEAMCHECK_ZERO_PADDING = 1 << 2,      /* Writes 0 to output padding: -inf in lse, -1 in blocks. */
  SEAMCHECK_FINITE_PADDING = 1 << 3,    /* Needs input padding to be finite. */
  SEAMCHECK_DETERMINISTIC = 1 << 4,     /* Repeats bit for bit when a request asks for it. */
  SEAMCHECK_BF16_ACCUMULATION = 1 << 5, /* Merges the ranks' partial results in bf16. */
  SEAMCHECK_SCHEMES = 1 << 6,           /* Follows the request's `scheme`. */
  /* Holds these in the data's type, or in bf16 whatever the data's type, and not in fp32. */
  SEAMCHECK_ROUNDED_SCORES = 1 << 7,
  SEAMCHECK_BF16_SCORES = 1 << 8,
  SEAMCHECK_ROUNDED_STATE = 1 << 9,
  SEAMCHECK_BF16_STATE = 1 << 10,
  SEAMCHECK_ROUNDED_SUMS = 1 << 11,
  SEAMCHECK_BF16_SUMS = 1 << 12
};

typedef struct SeamcheckBackend {
  uint32_t abi_version; /* SEAMCHECK_ABI_VERSION */
  uint32_t flags;
  const char* name;
  void* self;
  /* Must answer alike on every rank. */
  SeamcheckStatus (*supports)(void* self, const SeamcheckRequest* request,
                              SeamcheckMessage* message);
  /* May be null if the backend needs none. */
  SeamcheckStatus (*workspace_size)(void* self, const SeamcheckRequest* request, size_t* bytes,
                                    SeamcheckMessage* message);
  SeamcheckStatus (*run)(void* self, const SeamcheckRequest* request, SeamcheckMessage* message);
  /* Since version 2: the features that the backend knows, such as "attention.causal", and then a
   * null. It meets no case that needs another. If this is null, it knows those of version 1. */
  const char* const* features;
} SeamcheckBackend;

/* The table must live as long as the library. */
__attribute__((visibility("default"))) const SeamcheckBackend* seamcheck_backend(void);

#ifdef __cplusplus
}
#endif

#endif /* SEAMCHECK_PLUGIN_H_ */
