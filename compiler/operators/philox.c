/* Four standard normals: Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011), then the Box-Muller transform. */
static void philox(double *draws, double a0, double a1, double a2, double a3, double key, double high)
{
    const unsigned long long mask = 0xffffffffu;
    unsigned long long k0 = (unsigned long long)(long long)key, k1 = (unsigned long long)high + (k0 >> 32);
    unsigned long long c[4];
    c[0] = (unsigned long long)a0;
    c[1] = (unsigned long long)a1;
    c[2] = (unsigned long long)a2;
    c[3] = (unsigned long long)a3;
    for (int done = 0; done < 10; done++) {
        const unsigned long long p0 = c[0] * 0xd2511f53u, p1 = c[2] * 0xcd9e8d57u;
        c[0] = ((p1 >> 32) ^ c[1] ^ k0) & mask;
        c[1] = p1 & mask;
        c[2] = ((p0 >> 32) ^ c[3] ^ k1) & mask;
        c[3] = p0 & mask;
        k0 += 0x9e3779b9u;
        k1 += 0xbb67ae85u;
    }
    for (int pair = 0; pair < 4; pair += 2) {
        const double radius = sqrt(-2 * log(((double)c[pair] + 0.5) * 0x1p-32));
        const double angle = (double)c[pair + 1] * (6.283185307179586 * 0x1p-32);
        draws[pair] = radius * cos(angle);
        draws[pair + 1] = radius * sin(angle);
    }
}
