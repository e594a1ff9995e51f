/* What a library needs on Windows besides the system's ucrtbase.dll. It takes the place of MinGW's runtime, which zig
   would spend minutes building before its first kernel. */

int DllMainCRTStartup(void *library, unsigned reason, void *reserved) { return 1; }

/* Thread-local variables: the loader finds their template, between these two bytes, through `_tls_used`. */
unsigned _tls_index;
__attribute__((section(".tls"))) char _tls_start;
__attribute__((section(".tls$ZZZ"))) char _tls_end;
__attribute__((used)) const struct {
    void *start, *end, *index, *callbacks;
    unsigned zero_fill, characteristics;
} _tls_used = {&_tls_start, &_tls_end, &_tls_index};

#ifdef __x86_64__
/* Windows commits a stack one page at a time, so a function with a frame of %rax bytes has each page touched first. */
__asm__(".text\n"
        ".globl ___chkstk_ms\n"
        "___chkstk_ms:\n"
        "    push %rcx\n"
        "    xor %ecx, %ecx\n"
        "1:  sub $4096, %rcx\n"
        "    test %al, 16(%rsp, %rcx)\n"
        "    add %rax, %rcx\n"
        "    jle 2f\n"
        "    sub %rax, %rcx\n"
        "    jmp 1b\n"
        "2:  pop %rcx\n"
        "    ret\n");
#endif
