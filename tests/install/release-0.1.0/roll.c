/* A plug-in in C: `roll` over packed sequences, sharded in zigzag. Every rank sends its shard to
 * all the others, and then looks up where each of its rows comes from. A real one would send halos.
 *
 *   seamcheck run --backend ./libexample_roll.so --op roll
 */
#include <seamcheck/core/plugin.h>
#include <stdio.h>
#include <string.h>

enum { kMostRanks = 64 };

static SeamcheckStatus answer(SeamcheckStatus status, SeamcheckMessage* message, const char* text) {
  snprintf(message->text, sizeof message->text, "%s", text);
  return status;
}

static const SeamcheckParameter* parameter(const SeamcheckRequest* request, const char* name) {
  const SeamcheckParameter* found = request->parameters;
  while (strcmp(found->name, name) != 0) ++found; /* All of the op's are listed. */
  return found;
}

static const DLTensor* tensor(const SeamcheckRequest* request, const char* name) {
  const SeamcheckTensor* found = request->tensors;
  while (strcmp(found->name, name) != 0) ++found;
  return &found->tensor;
}

static size_t row_bytes(const DLTensor* x) { return (size_t)x->shape[1] * x->dtype.bits / 8; }
static size_t shard_bytes(const DLTensor* x) { return (size_t)x->shape[0] * row_bytes(x); }

static SeamcheckStatus supports(void* self, const SeamcheckRequest* request,
                                SeamcheckMessage* message) {
  (void)self;
  if (strcmp(request->op, "roll") != 0 || strcmp(request->format, "thd") != 0) {
    return answer(SEAMCHECK_UNSUPPORTED, message, "only roll in thd");
  }
  if (strcmp(request->partition, "zigzag") != 0 || request->sp != 1 || request->cp > kMostRanks) {
    return answer(SEAMCHECK_UNSUPPORTED, message, "only zigzag, without sp, on up to 64 ranks");
  }
  if (parameter(request, "fill")->real != 0) {
    return answer(SEAMCHECK_UNSUPPORTED, message, "only fill=0");
  }

  /* An invalid case must be refused, on every rank alike. */
  const SeamcheckLayout* layout = &request->layout;
  const int64_t multiple = request->cp > 1 ? 2 * request->cp : 1;
  for (int64_t i = 0; i < layout->sequences; ++i) {
    const int64_t padded = layout->cu_seqlens_padded[i + 1] - layout->cu_seqlens_padded[i];
    if (layout->seqlens[i] < 0 || layout->seqlens[i] > padded || padded % multiple != 0) {
      return answer(SEAMCHECK_REFUSED, message, "a sequence must be padded to a multiple of 2 cp");
    }
  }
  if (layout->axis_length % multiple != 0) {
    return answer(SEAMCHECK_REFUSED, message, "the pack must be padded to a multiple of 2 cp");
  }
  return SEAMCHECK_OK;
}

static SeamcheckStatus workspace_size(void* self, const SeamcheckRequest* request, size_t* bytes,
                                      SeamcheckMessage* message) {
  (void)self;
  (void)message;
  *bytes = (size_t)request->cp * shard_bytes(tensor(request, "x"));
  return SEAMCHECK_OK;
}

/* Leaves the shards of x in the workspace, in rank order. */
static SeamcheckStatus gather(const SeamcheckRequest* request, SeamcheckMessage* message) {
  const SeamcheckCommunicator* ranks = request->communicator;
  const DLTensor* x = tensor(request, "x");
  const size_t bytes = shard_bytes(x);
  SeamcheckTransfer sends[kMostRanks];
  SeamcheckTransfer receives[kMostRanks];
  for (int peer = 0; peer < ranks->size; ++peer) {
    sends[peer] = (SeamcheckTransfer){peer, x->data, bytes};
    receives[peer] = (SeamcheckTransfer){peer, (char*)request->workspace + peer * bytes, bytes};
  }
  const SeamcheckStatus status = ranks->start(ranks->self, sends, ranks->size, receives,
                                              ranks->size, request->stream, message);
  return status == SEAMCHECK_OK ? ranks->wait(ranks->self, request->stream, message) : status;
}

typedef struct Place {
  int64_t rank;
  int64_t row;
} Place;

/* Rank r holds chunks r and 2cp-1-r of the sequence that has `padded` rows from row `start`. */
static Place place_of(int64_t position, int64_t start, int64_t padded, int64_t cp) {
  if (cp == 1) return (Place){0, start + position};
  const int64_t chunk_rows = padded / (2 * cp);
  const int64_t chunk = position / chunk_rows;
  const int64_t row = start / cp + position % chunk_rows;
  return chunk < cp ? (Place){chunk, row} : (Place){2 * cp - 1 - chunk, row + chunk_rows};
}

static SeamcheckStatus run(void* self, const SeamcheckRequest* request, SeamcheckMessage* message) {
  (void)self;
  const SeamcheckStatus status = gather(request, message);
  if (status != SEAMCHECK_OK) return status;

  const SeamcheckLayout* layout = &request->layout;
  const DLTensor* y = tensor(request, "y");
  const int64_t shift = parameter(request, "shift")->integer;
  const int shifts_padding = strcmp(parameter(request, "padding")->word, "shift") == 0;
  memset(y->data, 0, shard_bytes(y));
  /* The rows past the last offset are one more sequence, with no real token. */
  for (int64_t i = 0; i <= layout->sequences; ++i) {
    const int is_tail = i == layout->sequences;
    const int64_t start = layout->cu_seqlens_padded[i];
    const int64_t end = is_tail ? layout->axis_length : layout->cu_seqlens_padded[i + 1];
    const int64_t padded = end - start;
    const int64_t real = is_tail ? 0 : layout->seqlens[i];
    const int64_t length = shifts_padding ? padded : real;
    for (int64_t position = 0; position < length; ++position) {
      const Place to = place_of(position, start, padded, request->cp);
      if (to.rank != request->rank || shift > position || shift <= position - length) continue;
      const Place from = place_of(position - shift, start, padded, request->cp);
      const char* shard = (char*)request->workspace + from.rank * shard_bytes(y);
      memcpy((char*)y->data + to.row * row_bytes(y), shard + from.row * row_bytes(y), row_bytes(y));
    }
  }

  /* The report lists `sum` and `dx` as absent, instead of judging them. */
  for (size_t i = 0; i < request->tensor_count; ++i) {
    SeamcheckTensor* output = &request->tensors[i];
    output->skipped = output->is_output && strcmp(output->name, "y") != 0;
  }
  return SEAMCHECK_OK;
}

const SeamcheckBackend* seamcheck_backend(void) {
  static const SeamcheckBackend table = {.abi_version = SEAMCHECK_ABI_VERSION,
                                         .flags = SEAMCHECK_DETERMINISTIC,
                                         .name = "example_roll",
                                         .supports = supports,
                                         .workspace_size = workspace_size,
                                         .run = run};
  return &table;
}
