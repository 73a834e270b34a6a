from nlm_jax.cli import main

main()
