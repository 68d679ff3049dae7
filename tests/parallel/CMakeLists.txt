seamcheck_test(parallel
  LIBRARIES seamcheck::parallel seamcheck::cpu seamcheck::transport seamcheck::reference
            seamcheck::cases)
