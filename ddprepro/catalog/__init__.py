"""Cases and entries: their records, pages and signatures, and how they are found."""
