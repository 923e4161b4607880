// For GELU in float32. activations.h includes these numbers, and the code generator reads them.
// With t = 1 / (1 + a |x|), the normal distribution's tail is t * exp(-x^2 / 2) * p(t).
// First comes a, and then a least-squares fit of p, from its highest power down.
0.28, 0.0233482661, -0.0860348855, 0.0752066711, 0.0147489794, 0.0573815608, 0.0903652038, 0.101356843, 0.111936829, 0.111690562
