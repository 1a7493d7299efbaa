"""Operations for orchestrators."""
