/* Gives a message in place of an illegal instruction. cmake/Processor.cmake lists the features. */
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define NEED(feature)   \
  __builtin_cpu_init(); \
  if (!__builtin_cpu_supports(feature)) strcat(lacking, " " feature);

/* Clang 14 and GCC 10 cannot ask for some features. Every processor with AVX2 has those. */
#if __GNUC__ >= 11
#define NEED_IF_KNOWN(feature) NEED(feature)
#else
#define NEED_IF_KNOWN(feature)
#endif

/* Why this build cannot run on this processor, or NULL if it can. */
const char* seamcheck_processor_error(void) {
  static char message[512];
  char lacking[256] = "";
  SEAMCHECK_NEEDED
  if (lacking[0] == '\0') return NULL;
  snprintf(
      message, sizeof message,
      "this build is for %s processors, and this one lacks%s. Build Seamcheck on this "
      "machine, or with -DSEAMCHECK_ARCH=x86-64 (for pip: -Ccmake.define.SEAMCHECK_ARCH=x86-64)",
      SEAMCHECK_ARCH, lacking);
  return message;
}

#ifdef SEAMCHECK_CHECK_ON_LOAD
/* The priority puts this before every static initialiser, which may use those instructions too. */
__attribute__((constructor(101))) static void require_processor(void) {
  const char* error = seamcheck_processor_error();
  if (error == NULL) return;
  fprintf(stderr, "seamcheck: %s\n", error);
  _exit(2);
}
#endif
