"""`python -m omnijax`"""

from omnijax.cli import main

main()
