/* A solver's steps set the CPU's flags for no reason. Its kernel puts them back, and reports its own overflow check. */
#ifdef __x86_64__
#define OWN_FLAGS(alarm) unsigned flags = __builtin_ia32_stmxcsr(); alarm = ALL(0)
#define RESTORE_FLAGS __asm__ volatile("ldmxcsr %0" : : "m"(flags) : "memory")
#else
#include <fenv.h>
#define OWN_FLAGS(alarm) fexcept_t flags; fegetexceptflag(&flags, FE_ALL_EXCEPT); alarm = ALL(0)
#define RESTORE_FLAGS fesetexceptflag(&flags, FE_ALL_EXCEPT)
#endif
#define ALARM_IF(alarm) \
    RESTORE_FLAGS; \
    volatile double huge = 1e300; \
    EACH_LANE if (((M)alarm)[lane]) huge *= huge
